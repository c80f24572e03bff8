package nodes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func create[T any](tb testing.TB, create func(context.Context, T, metav1.CreateOptions) (T, error), object T) T {
	tb.Helper()
	created, err := create(tb.Context(), object, metav1.CreateOptions{})
	testutil.NoError(tb, err)
	return created
}

func expectContains(tb testing.TB, text string, parts ...string) {
	tb.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			tb.Errorf("expected %q in:\n%s", part, text)
		}
	}
}

// api is an administrator's client for a lab cluster or a bare apiserver.
type api struct {
	kubernetes.Interface
	config *rest.Config
}

func (a api) getNode(tb testing.TB, name string) *corev1.Node {
	tb.Helper()
	node, err := a.CoreV1().Nodes().Get(tb.Context(), name, metav1.GetOptions{})
	testutil.NoError(tb, err)
	return node
}

func (a api) patchNode(tb testing.TB, name, patch string) {
	tb.Helper()
	_, err := a.CoreV1().Nodes().Patch(context.Background(), name, types.MergePatchType, []byte(patch),
		metav1.PatchOptions{FieldManager: "kubectl"})
	testutil.NoError(tb, err)
}

// listEventReasons returns the reasons of the Events that the library has recorded for a node.
func (a api) listEventReasons(tb testing.TB, node string) []string {
	tb.Helper()
	list, err := a.CoreV1().Events("default").List(tb.Context(), metav1.ListOptions{
		FieldSelector: "source=quorate,involvedObject.name=" + node,
	})
	testutil.NoError(tb, err)
	var reasons []string
	for _, e := range list.Items {
		reasons = append(reasons, e.Reason)
	}
	slices.Sort(reasons)
	return slices.Compact(reasons)
}

// writeKubeconfig writes a kubeconfig that impersonates user, or uses the administrator if user is empty.
func (a api) writeKubeconfig(tb testing.TB, user string) string {
	tb.Helper()
	path, c := filepath.Join(tb.TempDir(), "kubeconfig"), a.config
	testutil.NoError(tb, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{
			"lab": {Server: c.Host, TLSServerName: c.ServerName, CertificateAuthorityData: c.CAData},
		},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{
			"lab": {Token: c.BearerToken, ClientCertificateData: c.CertData, ClientKeyData: c.KeyData, Impersonate: user},
		},
		Contexts:       map[string]*clientcmdapi.Context{"lab": {Cluster: "lab", AuthInfo: "lab"}},
		CurrentContext: "lab",
	}, path))
	return path
}

// example is a built example, and a kubeconfig with exactly the permissions in its rbac.yaml.
type example struct{ path, kubeconfig string }

// readRoles reads an example's rbac.yaml.
func readRoles(tb testing.TB, example string) (all []rbacv1.Role) {
	tb.Helper()
	root, err := testbin.Root()
	testutil.NoError(tb, err)
	manifest, err := os.ReadFile(filepath.Join(root, "examples", example, "rbac.yaml"))
	testutil.NoError(tb, err)
	for document := range strings.SplitSeq(string(manifest), "\n---\n") {
		var role rbacv1.Role
		testutil.NoError(tb, yaml.UnmarshalStrict([]byte(document), &role))
		all = append(all, role)
	}
	return all
}

func (a api) installExample(tb testing.TB, name string) example {
	tb.Helper()
	rbac, user := a.RbacV1(), []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: name}}
	for _, role := range readRoles(tb, name) {
		ref := rbacv1.RoleRef{Kind: role.Kind, Name: role.Name}
		if role.Kind == "Role" {
			create(tb, rbac.Roles(role.Namespace).Create, &role)
			create(tb, rbac.RoleBindings(role.Namespace).Create, &rbacv1.RoleBinding{
				ObjectMeta: role.ObjectMeta, RoleRef: ref, Subjects: user,
			})
		} else {
			create(tb, rbac.ClusterRoles().Create, &rbacv1.ClusterRole{ObjectMeta: role.ObjectMeta, Rules: role.Rules})
			create(tb, rbac.ClusterRoleBindings().Create, &rbacv1.ClusterRoleBinding{
				ObjectMeta: role.ObjectMeta, RoleRef: ref, Subjects: user,
			})
		}
	}
	return example{testbin.Example(tb, name), a.writeKubeconfig(tb, name)}
}

// process is a running program, whose output goes to a file.
type process struct {
	cmd        *exec.Cmd
	outputPath string
}

func (e example) start(tb testing.TB, args ...string) process {
	tb.Helper()
	p := process{exec.CommandContext(tb.Context(), e.path, args...), filepath.Join(tb.TempDir(), "output")}
	out, err := os.Create(p.outputPath)
	testutil.NoError(tb, err)
	defer out.Close()
	p.cmd.Env, p.cmd.Stdout, p.cmd.Stderr = append(os.Environ(), "KUBECONFIG="+e.kubeconfig), out, out
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	testutil.NoError(tb, p.cmd.Start())
	tb.Cleanup(func() {
		_ = p.cmd.Wait() // The test's context has killed it if it was still running.
		if tb.Failed() || testing.Verbose() {
			tb.Logf("%s %q:\n%.6000s", filepath.Base(e.path), args, p.readOutput())
		}
	})
	return p
}

// run runs the program to its end, checks its exit code and returns its output.
func (e example) run(tb testing.TB, code int, args ...string) string {
	tb.Helper()
	return e.start(tb, args...).waitForExit(tb, code)
}

func (p process) readOutput() string {
	text, _ := os.ReadFile(p.outputPath)
	return string(text)
}

func (p process) waitForExit(tb testing.TB, code int) string {
	tb.Helper()
	if err := p.cmd.Wait(); p.cmd.ProcessState.ExitCode() != code {
		tb.Fatalf("%q ended with %v, expected exit code %d", p.cmd.Args, err, code)
	}
	return p.readOutput()
}

func (p process) waitForOutput(tb testing.TB, text string) {
	tb.Helper()
	lab.WaitUntil(tb, fmt.Sprintf("the output %q", text), func(context.Context) error {
		if !strings.Contains(p.readOutput(), text) {
			return errors.New("the output does not contain it yet")
		}
		return nil
	})
}

func (p process) stop(tb testing.TB) string {
	tb.Helper()
	testutil.NoError(tb, p.cmd.Process.Signal(syscall.SIGTERM))
	return p.waitForExit(tb, 0)
}
