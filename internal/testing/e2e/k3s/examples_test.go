package k3s

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/e2e/k3s/standin"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// newMachineCommand returns a command that runs in a mount namespace with the machine's /etc and service manager.
func newMachineCommand(t *testing.T, m *standin.Machine, commandLine ...string) *exec.Cmd {
	const script = `mount -t overlay overlay -o "lowerdir=$1/etc:/etc" /etc; mount --bind "$2" /usr/local/sbin; shift 2; exec "$@"`
	return exec.CommandContext(t.Context(), "unshare", append([]string{"--mount", "sh", "-ec", script, "sh", m.Root,
		m.StateDirectory()},
		commandLine...)...)
}

func expectOutput(t *testing.T, cmd *exec.Cmd, expectedCode int, expectedTexts ...string) {
	t.Helper()
	output, _ := cmd.CombinedOutput()
	t.Logf("%s", output)
	testutil.ExpectEqual(t, "exit code", expectedCode, cmd.ProcessState.ExitCode())
	for _, expected := range expectedTexts {
		if !strings.Contains(string(output), expected) {
			t.Errorf("expected %q in the output", expected)
		}
	}
	if strings.Contains(string(output), tokenPassword) {
		t.Error("the output contains the token")
	}
}

// expectDoctor runs doctor on the server, without a kubeconfig. Its only flag allows for a slow test machine.
func expectDoctor(t *testing.T, m *standin.Machine, expectedCode int, expectedTexts ...string) {
	t.Helper()
	cmd := newMachineCommand(t, m, testbin.Example(t, "doctor"), "--timeout=1m")
	cmd.Env = []string{"HOME=" + t.TempDir(), "PATH=" + os.Getenv("PATH")}
	expectOutput(t, cmd, expectedCode, expectedTexts...)
}

func testDoctorOnSQLite(t *testing.T, c *cluster) {
	s1 := c.nodes["s1"]
	expectDoctor(t, s1, 0, "No check failed", "kube-apiserver "+oldBuild)
	testutil.NoError(t, s1.IssueCertificate("client-scheduler", time.Now().Add(-time.Hour)))
	withDropIn(t, s1, "token: stale", func() {
		expectDoctor(t, s1, 1, string(datastore.ReasonTokenMismatch), "client-scheduler.crt", "restart the k3s or RKE2 service")
	})
}

// startSSHServer runs sshd on the machine for each connection to the returned loopback address.
func startSSHServer(t *testing.T, m *standin.Machine, keyPath string) string {
	testutil.NoError(t, os.MkdirAll("/run/sshd", 0o755))
	configPath := filepath.Join(t.TempDir(), "sshd_config")
	writeFile(t, configPath, fmt.Appendf(nil, "HostKey %s\nAuthorizedKeysFile %[1]s.pub\nSetEnv HOME=%s\nStrictModes no\nUsePAM yes\n"+
		"PasswordAuthentication no\nKbdInteractiveAuthentication no\nPermitUserRC no\nSubsystem sftp internal-sftp\n", keyPath, t.TempDir()))
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	testutil.NoError(t, err)
	var sessions sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		sessions.Wait()
	})
	sessions.Go(func() {
		for conn, err := listener.AcceptTCP(); err == nil; conn, err = listener.AcceptTCP() {
			sessions.Go(func() {
				defer conn.Close()
				socket := testutil.Must(conn.File())
				defer socket.Close()
				sshd := newMachineCommand(t, m, "/usr/sbin/sshd", "-i", "-f", configPath, "-E", configPath+".log")
				sshd.Stdin, sshd.Stdout = socket, socket
				_ = sshd.Run() // It fails when the client disconnects.
			})
		}
	})
	return listener.Addr().String()
}

// runExample runs upgrade-k3s with --dry-run and then without it, and returns the path of its backup.
func (c *cluster) runExample(t *testing.T, version string, expectedPlanTexts ...string) string {
	binary := writeBinary(t, c.buildBinary(version))
	directory := filepath.Dir(binary.Path)
	keyPath, inventoryPath := filepath.Join(directory, "key"), filepath.Join(directory, "cluster.yaml")
	testutil.NoError(t, exec.CommandContext(t.Context(), "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keyPath).Run())
	writeFile(t, filepath.Join(directory, "sha256sum-amd64.txt"), []byte(binary.SHA256+"  k3s\n"))
	entries, knownHosts := map[string]string{}, ""
	for _, m := range c.Machines() {
		address := startSSHServer(t, m, keyPath)
		entries[m.Args[0]] += fmt.Sprintf("  - {name: %s, address: %q}\n", m.Name, address)
		knownHosts += "[" + strings.Replace(address, ":", "]:", 1) + " " + string(readFile(t, keyPath+".pub"))
	}
	writeFile(t, filepath.Join(directory, "known_hosts"), []byte(knownHosts))
	writeFile(t, inventoryPath, fmt.Appendf(nil, "version: %s\nbinaries: [{path: k3s, checksums: sha256sum-amd64.txt}]\n"+
		"ssh: {user: root, config: none, key: key, knownHosts: known_hosts}\nservers:\n%sagents:\n%s", version, entries["server"], entries["agent"]))
	newCommand := func(args ...string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), testbin.Example(t, "upgrade-k3s"), append(args, inventoryPath)...)
		cmd.Env = []string{"HOME=" + directory, "KUBECONFIG=" + c.gateway.KubeconfigPath()}
		return cmd
	}
	startCounts := c.listStartCounts()
	expectOutput(t, newCommand("--dry-run"), 0, expectedPlanTexts...)
	testutil.ExpectEqual(t, "start counts after the plan", startCounts, c.listStartCounts())
	expectOutput(t, newCommand(), 0, "is upgraded")
	return inventoryPath + ".before-" + version + ".backup"
}

func testExampleOnSQLite(t *testing.T, c *cluster) {
	backupPath := c.runExample(t, newBuild, "the API is unavailable while the only server restarts")
	c.expectCleanState(t, newBuild)
	testutil.NoError(t, selectError(datastore.VerifyBackup(t.Context(), backupPath)))
}
