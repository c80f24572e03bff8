package hosts_test

import (
	"os/exec"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// The node's sshd runs a fixed command, whose output shows that the login succeeded.
func TestInventory_UsesSSHConfigByDefault(t *testing.T) {
	program := testbin.Example(t, "upgrade-cluster")
	api := lab.StartAPIServer(t, lab.APIServerOptions{})
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "cp1", Labels: map[string]string{"node-role.kubernetes.io/control-plane": ""}}}
	_, err := api.Client().CoreV1().Nodes().Create(t.Context(), node, metav1.CreateOptions{})
	testutil.NoError(t, err)
	home := newSSHHome(t)
	bastion, server := home.startServer("MaxSessions 0"), home.startServer("ForceCommand echo logged in as $USER")
	home.writeConfig("Host cp1\n HostName 127.0.0.1\n Port %s\n ProxyJump %s", server.port, bastion.address)
	home.runScript(`echo '{version: ` + lab.New + `, controlPlanes: [{name: cp1}]}' >inventory`)
	t.Setenv("KUBECONFIG", api.Kubeconfig)
	output, _ := exec.CommandContext(t.Context(), program, "--dry-run", home.path("inventory")).CombinedOutput()
	if !strings.Contains(string(output), "logged in as root") || bastion.totalCount.Load() == 0 {
		t.Errorf("expected a login through the jump host, got %d and:\n%s", bastion.totalCount.Load(), output)
	}
}
