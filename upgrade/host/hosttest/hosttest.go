// Package hosttest is the conformance suite for a [host.Host]. The library's own hosts pass it, and its steps rely on
// every behavior that it checks.
//
// The machine under test must run Linux, with a POSIX sh and GNU coreutils in the PATH of [host.Host.Run].
package hosttest

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"net"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/upgrade/host"
)

// Listen opens a "tcp" or "unix" listener on the machine under test. It is [net.Listen] if the test runs on that machine.
type Listen func(network, address string) (net.Listener, error)

// shellUnsafeName is a file name that breaks a shell command unless it is quoted correctly.
const shellUnsafeName = "-a 'b' \"c\" $(d) `e` ; * \\ é\n"

// Run tests h, in one subtest for each behavior. Each subtest creates a directory below parent, an absolute path on the
// machine, and removes it afterwards. Keep parent under 80 bytes, because the directories hold Unix sockets.
//
// If listen is nil, the subtests of Dial are reported as skipped.
func Run(t *testing.T, h host.Host, parent string, listen Listen) {
	if h == nil || !path.IsAbs(parent) {
		t.Fatalf("hosttest.Run requires a Host and an absolute path as parent, got %T and %q", h, parent)
	}
	for name, test := range map[string]func(fixture){
		"WriteAndRead":                    testWriteAndRead,
		"LargeFile":                       testLargeFile,
		"MissingFile":                     testMissingFile,
		"ContentErrorChangesNothing":      testContentError,
		"CancelledWriteChangesNothing":    testCancelledWrite,
		"ConditionalWrite":                testConditionalWrite,
		"SymlinksAndReadDir":              testSymlinksAndReadDir,
		"OpenRejectsIrregularFiles":       testOpenIrregularFile,
		"Directories":                     testDirectories,
		"ArgumentsAreQuoted":              testArgumentQuoting,
		"EnvMayOverridePath":              testOverriddenPath,
		"ExitStatus":                      testExitStatus,
		"CancelKillsTheProcessGroup":      testCancelKillsProcessGroup,
		"BackgroundChildDoesNotDelayRun":  testBackgroundChild,
		"OutputIsStreamedAndNotReturned":  testStreamedOutput,
		"CancelledContextChangesNothing":  testCancelledContext,
		"ConcurrentCalls":                 testConcurrentCalls,
		"SlowReaderReceivesAllOutput":     testSlowOutputReader,
		"DialDeliversAllDataToSlowReader": testSlowSocketReader,
		"DialSupportsDataAndDeadlines":    testDial,
	} {
		t.Run(name, func(t *testing.T) {
			f := fixture{t, h, path.Join(parent, "hosttest-"+rand.Text()[:8]), listen}
			f.requireNoError(h.MkdirAll(t.Context(), f.dir))
			t.Cleanup(f.removeDirectory)
			test(f)
		})
	}
}

type fixture struct {
	*testing.T
	h      host.Host
	dir    string
	listen Listen
}

func (f fixture) path(name string) string { return f.dir + "/" + name }

// removeDirectory has its own context, because the test's context ends before its cleanup.
func (f fixture) removeDirectory() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	f.requireNoError(f.h.RemoveAll(ctx, f.dir))
}

func (f fixture) skipWithoutListen() {
	if f.listen == nil {
		f.Skip("Host.Dial is not tested, because the argument listen of hosttest.Run is nil")
	}
}

func (f fixture) requireNoError(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f fixture) assertErrorIs(operation string, err, target error) {
	f.Helper()
	if !errors.Is(err, target) {
		f.Errorf("%s: error %v, expected %v", operation, err, target)
	}
}

func (f fixture) assertEqual(expected, got any) {
	f.Helper()
	if diff := cmp.Diff(expected, got); diff != "" {
		f.Errorf("(-expected +got):\n%s", diff)
	}
}

func (f fixture) writeFile(name, text string) {
	f.Helper()
	f.requireNoError(f.h.WriteFile(f.Context(), f.path(name), strings.NewReader(text), host.WriteOptions{}))
}

func (f fixture) readFile(name string) string {
	f.Helper()
	data, err := host.ReadFile(f.Context(), f.h, f.path(name), 1<<30)
	f.requireNoError(err)
	return string(data)
}

func (f fixture) statMode(name string) fs.FileMode {
	f.Helper()
	file, err := f.h.Stat(f.Context(), f.path(name))
	f.requireNoError(err)
	return file.Mode
}

func (f fixture) listNames() (names []string) {
	f.Helper()
	files, err := f.h.ReadDir(f.Context(), f.dir)
	f.requireNoError(err)
	for _, file := range files {
		names = append(names, file.Name)
	}
	return names
}

// newShellCommand returns a command that runs script in the test's directory.
func (f fixture) newShellCommand(script string) host.Command {
	return host.Command{Path: "sh", Args: []string{"-c", `cd "$0" || exit; ` + script, f.dir}}
}

func (f fixture) runShell(script string) {
	f.Helper()
	_, err := f.h.Run(f.Context(), f.newShellCommand(script))
	f.requireNoError(err)
}
