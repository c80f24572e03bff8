package hosttest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/upgrade/host"
)

func testArgumentQuoting(f fixture) {
	args := []string{shellUnsafeName, "", "\x81\xff", "a=b"}
	out, err := f.h.Run(f.Context(), host.Command{
		Path: "sh",
		Args: append([]string{"-c", `cat; printf '%s|' "$VALUE" "$@"`, "sh"}, args...),
		Env:  []string{"VALUE=" + shellUnsafeName},
	})
	f.requireNoError(err)
	f.assertEqual(shellUnsafeName+"|"+strings.Join(args, "|")+"|", string(out))
}

// testOverriddenPath checks that Command.Env does not affect the Host's own helper programs.
func testOverriddenPath(f fixture) {
	_, err := f.h.Run(f.Context(), host.Command{Path: "/bin/sleep", Args: []string{"0.3"}, Env: []string{"PATH=/nonexistent"}})
	f.requireNoError(err)
}

func testExitStatus(f fixture) {
	out, err := f.h.Run(f.Context(), f.newShellCommand("echo out; seq 5000 >&2; echo last line >&2; exit 127"))
	if exit, ok := errors.AsType[*host.ExitError](err); !ok || exit.Code != 127 || !strings.HasSuffix(exit.Stderr, "last line\n") ||
		len(exit.Stderr) > 4096 || string(out) != "out\n" {
		f.Errorf("Run = %q, %v; expected the output, status 127 and the end of standard error", out, err)
	}
	_, err = f.h.Run(f.Context(), f.newShellCommand("kill -KILL $$"))
	if exit, ok := errors.AsType[*host.ExitError](err); !ok || exit.Code != -1 {
		f.Errorf("Run of a killed program = %v, expected status -1", err)
	}
	_, err = f.h.Run(f.Context(), host.Command{Path: "no-such-program"})
	f.assertErrorIs("Run", err, exec.ErrNotFound)
}

// waitUntil polls a shell condition on the machine.
func (f fixture) waitUntil(condition string) {
	f.Helper()
	f.runShell(defineRunning + fmt.Sprintf(`n=0; until %s; do [ $((n += 1)) -lt 1200 ] || exit 1; sleep 0.1; done`, condition))
}

// defineRunning defines a shell function of a PID file. It excludes zombies, which a container's init may never reap.
const defineRunning = `running() { read -r pid <"$1" || exit; kill -0 $pid && ! grep -qs '^State:.Z' /proc/$pid/status; }; `

func testCancelKillsProcessGroup(f fixture) {
	ctx, cancel := context.WithCancel(f.Context())
	defer cancel()
	var group errgroup.Group
	group.Go(func() error {
		_, err := f.h.Run(ctx, f.newShellCommand(longRunningScript))
		return err
	})
	f.waitUntil("[ -s pid ]")
	cancel()
	f.assertErrorIs("Run", group.Wait(), context.Canceled)
	f.waitUntil("! running pid && ! running child")
}

// testBackgroundChild's child holds both output pipes until the test kills it, which fails if it has exited.
func testBackgroundChild(f fixture) {
	for _, code := range []int{0, 3} {
		script := fmt.Sprint("sleep 300 & echo $! >child; seq 100000; echo reason >&2; exit ", code)
		out, err := f.h.Run(f.Context(), f.newShellCommand(script))
		f.runShell(defineRunning + `running child && kill $pid`)
		f.assertEqual(100000, bytes.Count(out, []byte("\n")))
		if code == 0 {
			f.requireNoError(err)
		} else {
			exit, _ := errors.AsType[*host.ExitError](err)
			f.assertEqual(&host.ExitError{Path: "sh", Code: code, Stderr: "reason\n"}, exit)
		}
	}
}

// testStreamedOutput's program exits only after the test has received its output.
func testStreamedOutput(f fixture) {
	reader, writer := io.Pipe()
	cmd := f.newShellCommand("printf a; printf b >&2; for n in $(seq 1200); do [ -e received ] && exit 3; sleep 0.1; done")
	cmd.Output = writer
	var out []byte
	var group errgroup.Group
	group.Go(func() (err error) {
		defer writer.Close()
		out, err = f.h.Run(f.Context(), cmd)
		return err
	})
	streamed := make([]byte, 2)
	_, err := io.ReadFull(reader, streamed)
	f.requireNoError(err)
	f.writeFile("received", "")
	rest, _ := io.ReadAll(reader)
	slices.Sort(streamed)
	f.assertEqual("ab", string(streamed)+string(rest))
	exit, _ := errors.AsType[*host.ExitError](group.Wait())
	f.assertEqual(&host.ExitError{Path: "sh", Code: 3}, exit)
	f.assertEqual("", string(out))
}

// testConcurrentCalls makes more calls than an SSH server has sessions.
func testConcurrentCalls(f fixture) {
	var group errgroup.Group
	expected := make([]string, 25)
	for i := range expected {
		expected[i] = strconv.Itoa(10 + i)
		group.Go(func() error {
			_, err := f.h.Run(f.Context(), f.newShellCommand("sleep 0.1"))
			return errors.Join(err, f.h.WriteFile(f.Context(), f.path(expected[i]), strings.NewReader(expected[i]), host.WriteOptions{}))
		})
	}
	f.requireNoError(group.Wait())
	f.assertEqual(expected, f.listNames())
}

func testDial(f fixture) {
	f.skipWithoutListen()
	for network, address := range map[string]string{"tcp": "127.0.0.1:0", "unix": f.path("s")} {
		listener, err := f.listen(network, address)
		f.requireNoError(err)
		data := make([]byte, 1<<20)
		_, _ = rand.Read(data)
		var group errgroup.Group
		group.Go(func() error { // It echoes the data and closes the connection.
			conn, err := listener.Accept()
			if err != nil {
				return err
			}
			defer conn.Close()
			_, err = io.CopyN(conn, conn, int64(len(data)))
			return err
		})
		ctx, cancel := context.WithCancel(f.Context())
		conn, err := f.h.Dial(ctx, network, listener.Addr().String())
		cancel() // The connection outlives the context of Dial.
		f.requireNoError(err)
		f.requireNoError(conn.SetReadDeadline(time.Now().Add(10 * time.Millisecond)))
		_, err = conn.Read(make([]byte, 1))
		f.assertErrorIs("Read past the deadline", err, os.ErrDeadlineExceeded)
		f.requireNoError(conn.SetDeadline(time.Now().Add(time.Minute)))
		group.Go(func() error {
			_, err := conn.Write(data)
			return err
		})
		echo, err := io.ReadAll(conn)
		f.requireNoError(errors.Join(err, group.Wait(), conn.Close()))
		if !bytes.Equal(data, echo) {
			f.Errorf("%s: the echo differs: %d bytes of %d", network, len(echo), len(data))
		}
		if unix, ok := listener.(interface{ SetUnlinkOnClose(bool) }); ok {
			unix.SetUnlinkOnClose(false)
		}
		f.requireNoError(listener.Close())
		err = f.dialUntilError(network, listener.Addr().String())
		f.assertErrorIs("Dial of a closed "+network+" socket", err, syscall.ECONNREFUSED)
	}
}

// dialUntilError returns the first error of Dial other than a reset, or its last result after a minute. A closed listener
// accepts connections while a child of this process has a copy of it, between fork and exec, and then resets them.
func (f fixture) dialUntilError(network, address string) error {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		conn, err := f.h.Dial(f.Context(), network, address)
		if err == nil {
			_ = conn.Close()
		}
		if err != nil && !errors.Is(err, syscall.ECONNRESET) || time.Now().After(deadline) {
			return err
		}
	}
}

// slowCounter counts bytes slowly enough that every buffer before it is full when the sender ends.
type slowCounter struct{ byteCount int }

func (c *slowCounter) Write(p []byte) (int, error) {
	time.Sleep(2 * time.Millisecond)
	c.byteCount += len(p)
	return len(p), nil
}

// slowReaderSize is more data than the window of an SSH channel holds.
const slowReaderSize = 4 << 20

func testSlowOutputReader(f fixture) {
	var output slowCounter
	args := []string{"-c", strconv.Itoa(slowReaderSize), "/dev/zero"}
	_, err := f.h.Run(f.Context(), host.Command{Path: "head", Args: args, Output: &output})
	f.requireNoError(err)
	f.assertEqual(slowReaderSize, output.byteCount)
}

func testSlowSocketReader(f fixture) {
	f.skipWithoutListen()
	var received slowCounter
	listener, err := f.listen("unix", f.path("s"))
	f.requireNoError(err)
	defer listener.Close()
	var group errgroup.Group
	group.Go(func() error {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		_, err = conn.Write(make([]byte, slowReaderSize))
		return errors.Join(err, conn.Close())
	})
	conn, err := f.h.Dial(f.Context(), "unix", f.path("s"))
	f.requireNoError(err)
	_, err = io.Copy(&received, conn)
	f.requireNoError(errors.Join(err, group.Wait(), conn.Close()))
	f.assertEqual(slowReaderSize, received.byteCount)
}
