package sqlservers

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"testing"
)

// TestMain also runs the subprocess that the test kills.
func TestMain(m *testing.M) {
	if len(os.Args) != 2 || os.Args[1] != "serve" {
		m.Run()
		return
	}
	docker, err := Connect(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	server, err := docker.Start(context.Background(), PostgreSQL, Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(server.Address)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func TestStart_ServerExitsWhenTestIsKilled(t *testing.T) {
	child := exec.CommandContext(t.Context(), os.Args[0], "serve")
	child.Stderr = os.Stderr
	_, inputErr := child.StdinPipe()
	output, err := child.StdoutPipe()
	if err := errors.Join(inputErr, err, child.Start()); err != nil {
		t.Fatal(err)
	}
	lines := bufio.NewScanner(output)
	if !lines.Scan() {
		t.Fatalf("no server was started: %v", child.Wait())
	}
	checkPortClosed := func(context.Context) error {
		conn, err := net.Dial("tcp", lines.Text())
		if err != nil {
			return nil
		}
		return errors.Join(errors.New("the server is listening"), conn.Close())
	}
	if checkPortClosed(t.Context()) == nil {
		t.Fatalf("nothing listens at %s", lines.Text())
	}
	_ = child.Process.Kill()
	_ = child.Wait()
	if err := waitUntil(t.Context(), "the server to exit", checkPortClosed); err != nil {
		t.Error(err)
	}
}
