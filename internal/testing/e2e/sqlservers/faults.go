package sqlservers

import (
	"context"
	"fmt"
)

// tmpfsSize is the size of the file system of a server without Options.OnDisk.
const tmpfsSize = "1536m"

// supervisorScript runs a server. After the first injected fault, it restarts the server on every exit, as a service
// manager would. Its state is in /dev/shm, because a fault may fill /tmp.
const supervisorScript = `while :; do
	%s "$@" &
	echo $! >/dev/shm/pid
	wait $! || [ -e /dev/shm/fault-injected ]
	while sleep 0.05; [ -e /dev/shm/down ]; do :; done
done`

// Kill sends SIGKILL to the server, which stays down until [Server.Restart].
func (s *Server) Kill(ctx context.Context) error { return s.sendSignal(ctx, "KILL") }

// ShutDown stops the server gracefully. It stays down until [Server.Restart].
func (s *Server) ShutDown(ctx context.Context) error {
	if s.Kind == PostgreSQL {
		return s.sendSignal(ctx, "INT") // On SIGTERM, PostgreSQL waits for its clients to disconnect.
	}
	return s.sendSignal(ctx, "TERM")
}

func (s *Server) sendSignal(ctx context.Context, name string) error {
	_, err := s.RunScript(ctx, `touch /dev/shm/fault-injected /dev/shm/down; pid=$(cat /dev/shm/pid)
		if kill -`+name+` $pid; then while [ -e /proc/$pid ]; do sleep 0.02; done; fi`)
	return err
}

// Freeze sends SIGSTOP to a MySQL or MariaDB server, until [Server.Restart]. Its port still accepts connections.
func (s *Server) Freeze(ctx context.Context) error {
	_, err := s.RunScript(ctx, `kill -STOP $(cat /dev/shm/pid)`)
	return err
}

// FillDisk leaves about freeBytes free on the tmpfs of a server without Options.OnDisk, until [Server.Restart].
func (s *Server) FillDisk(ctx context.Context, freeBytes int) error {
	_, err := s.RunScript(ctx, fmt.Sprintf(`touch /dev/shm/fault-injected
		[ "$(stat -f -c %%T /tmp)" = tmpfs ]
		dd if=/dev/zero of=/tmp/filler bs=4M 2>&1 | grep 'No space'
		truncate -s -%d /tmp/filler`, freeBytes))
	return err
}

// Restart reverts every fault, and waits until the administrator can connect.
func (s *Server) Restart(ctx context.Context) error {
	if _, err := s.RunScript(ctx, `kill -CONT $(cat /dev/shm/pid) || :; rm -f /tmp/filler /dev/shm/down`); err != nil {
		return err
	}
	return s.waitUntilReady(ctx)
}
