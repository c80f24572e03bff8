package replace

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// managementCluster is an apiserver in which examples/reconciler has only the permissions of its install.yaml.
type managementCluster struct {
	*lab.APIServer
	replacements            dynamic.ResourceInterface
	program, kubeconfigPath string
}

var replacementResource = schema.GroupVersionResource{Group: "example.quorate.io", Version: "v1", Resource: "replacements"}

func startManagementCluster(t testing.TB) *managementCluster {
	m := &managementCluster{APIServer: lab.StartAPIServer(t, lab.APIServerOptions{}), program: testbin.Example(t, "reconciler")}
	root, err := testbin.Root()
	testutil.NoError(t, err)
	for _, args := range [][]string{
		{"apply", "-f", filepath.Join(root, "examples/reconciler/install.yaml")},
		{"create", "serviceaccount", "reconciler"},
		{"create", "clusterrolebinding", "reconciler", "--clusterrole=quorate-reconciler", "--serviceaccount=default:reconciler"},
	} {
		args = append(args, "--kubeconfig", m.Kubeconfig, "--cache-dir", t.TempDir())
		if out, err := exec.CommandContext(t.Context(), lab.Binary(t, lab.New, "kubectl"), args...).CombinedOutput(); err != nil {
			t.Fatalf("kubectl %v: %v\n%s", args, err, out)
		}
	}
	token, err := m.Client().CoreV1().ServiceAccounts("default").
		CreateToken(t.Context(), "reconciler", &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	testutil.NoError(t, err)
	config := m.RESTConfig()
	m.replacements = dynamic.NewForConfigOrDie(config).Resource(replacementResource).Namespace("default")
	config.BearerToken, m.kubeconfigPath = token.Status.Token, filepath.Join(t.TempDir(), "kubeconfig")
	testutil.NoError(t, os.WriteFile(m.kubeconfigPath, encodeKubeconfig(t, config), 0o600))
	lab.WaitUntil(t, "the Replacement API", func(ctx context.Context) error {
		_, err := m.replacements.List(ctx, metav1.ListOptions{})
		return err
	})
	return m
}

func encodeKubeconfig(t testing.TB, c *rest.Config) []byte {
	data, err := clientcmd.Write(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"c": {Server: c.Host, TLSServerName: c.ServerName, CertificateAuthorityData: c.CAData}},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{
			"c": {Token: c.BearerToken, ClientCertificateData: c.CertData, ClientKeyData: c.KeyData},
		},
		Contexts: map[string]*clientcmdapi.Context{"c": {Cluster: "c", AuthInfo: "c"}}, CurrentContext: "c",
	})
	testutil.NoError(t, err)
	return data
}

// createClusterSecrets stores the Secrets of a workload cluster, as Cluster API does.
func (m *managementCluster) createClusterSecrets(ctx context.Context, name string, kubeconfig, ca, key []byte) error {
	for suffix, data := range map[string]map[string][]byte{"-kubeconfig": {"value": kubeconfig}, "-etcd": {"tls.crt": ca, "tls.key": key}} {
		secret := &corev1.Secret{Name: name + suffix, Data: data}
		if _, err := m.Client().CoreV1().Secrets("default").Create(ctx, secret, metav1.CreateOptions{}); err != nil {
			return err
		}
	}
	return nil
}

func (m *managementCluster) annotateReplacement(ctx context.Context, name, key, value string) error {
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%q}}}`, key, value)
	_, err := m.replacements.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// createReplacement creates a Replacement that is named after cluster. Without newNode, it provisions its machine.
func (m *managementCluster) createReplacement(ctx context.Context, cluster, oldNode, newNode, peerURL string) error {
	spec := map[string]any{"cluster": cluster, "old": oldNode}
	if newNode != "" {
		spec["new"], spec["peerURL"] = newNode, peerURL
	}
	_, err := m.replacements.Create(ctx, &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "example.quorate.io/v1", "kind": "Replacement", "metadata": map[string]any{"name": cluster}, "spec": spec,
	}}, metav1.CreateOptions{})
	return err
}

// requestHandler performs a request, such as "Join", for a node of a cluster.
type requestHandler func(cluster, request, node string) error

// infrastructure simulates the infrastructure provider. It calls handleRequest once for
// each request of a Replacement, writes the response, and caches the Replacements.
type infrastructure struct {
	store cache.Store

	mu       sync.Mutex
	requests map[string][]string
}

func (m *managementCluster) startInfrastructure(t testing.TB, handleRequest requestHandler) *infrastructure {
	client := dynamic.NewForConfigOrDie(m.RESTConfig())
	informer := dynamicinformer.NewFilteredDynamicInformer(client, replacementResource, "default", 0, nil, nil).Informer()
	i := &infrastructure{store: informer.GetStore(), requests: map[string][]string{}}
	var handlers sync.WaitGroup
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{UpdateFunc: func(_, object any) {
		o := object.(*unstructured.Unstructured)
		annotation := o.GetAnnotations()["example.quorate.io/asked"]
		request, node, _ := strings.Cut(annotation, " ")
		i.mu.Lock()
		defer i.mu.Unlock()
		if annotation == "" || slices.Contains(i.requests[o.GetName()], request) {
			return
		}
		i.requests[o.GetName()] = append(i.requests[o.GetName()], request)
		handlers.Go(func() {
			err := handleRequest(o.GetName(), request, node)
			if err == nil && request != "Join" && request != "Provision" { // No hook waits for those, and they could overwrite a later one.
				err = m.annotateReplacement(t.Context(), o.GetName(), "example.quorate.io/done", annotation)
			}
			if err != nil && t.Context().Err() == nil {
				t.Errorf("%s: %v", annotation, err)
			}
		})
	}})
	testutil.NoError(t, err)
	t.Cleanup(handlers.Wait)
	handlers.Go(func() { informer.RunWithContext(t.Context()) })
	cache.WaitForCacheSync(t.Context().Done(), informer.HasSynced)
	return i
}

func (i *infrastructure) listRequests(cluster string) []string {
	i.mu.Lock()
	defer i.mu.Unlock()
	return slices.Clone(i.requests[cluster])
}

// countReasons counts the Replacements by the reason of their condition.
// One that has succeeded is counted separately until its finalizer is removed.
func (i *infrastructure) countReasons() map[string]int {
	counts := map[string]int{}
	for _, object := range i.store.List() {
		o, reason := object.(*unstructured.Unstructured), ""
		conditions, _, _ := unstructured.NestedFieldNoCopy(o.Object, "status", "conditions")
		if list, _ := conditions.([]any); len(list) > 0 {
			reason, _, _ = unstructured.NestedString(list[0].(map[string]any), "reason")
		}
		if reason == "Succeeded" && len(o.GetFinalizers()) > 0 {
			reason = "Succeeded, with a finalizer"
		}
		counts[reason]++
	}
	return counts
}

// controllerProcess is a process of examples/reconciler.
type controllerProcess struct {
	exited chan struct{}
	kill   func()
}

// startController starts examples/reconciler, and kills it at the first output line for which shouldKill returns true.
func (m *managementCluster) startController(t testing.TB, shouldKill func(line string) bool, args ...string) controllerProcess {
	cmd := exec.Command(m.program, append(args, "--kubeconfig", m.kubeconfigPath)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	out, err := cmd.StdoutPipe()
	testutil.NoError(t, err)
	cmd.Stderr = cmd.Stdout
	testutil.NoError(t, cmd.Start())
	c := controllerProcess{exited: make(chan struct{})}
	c.kill = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		<-c.exited
	})
	go func() {
		defer close(c.exited)
		for lines := bufio.NewScanner(out); lines.Scan() && !shouldKill(lines.Text()); {
			continue
		}
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}()
	t.Cleanup(c.kill)
	return c
}
