// Package inplace tests in-place updates: packages background and nodepod, kubeadm.Kubelet and examples/capi-extension.
package inplace

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/api/runtime/catalog"
	hooks "sigs.k8s.io/cluster-api/api/runtime/hooks/v1alpha1"
	runtimev1 "sigs.k8s.io/cluster-api/api/runtime/v1beta2"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

const (
	extensionImage = "lab.test/capi-extension:1"
	// hookTimeout is the timeout that Cluster API applies to a handler that declares none.
	hookTimeout = hooks.DefaultHandlersTimeoutSeconds * time.Second
)

// managementCluster is an apiserver with Cluster API's Machine CRD, in which the extension has only the permissions of rbac.yaml.
type managementCluster struct {
	*lab.APIServer
	machines         dynamic.ResourceInterface
	program, kubectl string
	// directory holds the extension's kubeconfig and certificate.
	directory string
	https     *http.Client
}

func startManagementCluster(t *testing.T) *managementCluster {
	m := &managementCluster{program: testbin.Example(t, "capi-extension"), directory: t.TempDir()}
	m.APIServer, m.kubectl = startAPIServer(t), lab.Binary(t, lab.New, "kubectl")
	examples := filepath.Join(testutil.Must(testbin.Root()), "examples")
	list := exec.CommandContext(t.Context(), "go", "list", "-C", examples, "-m", "-f", "{{.Dir}}", "sigs.k8s.io/cluster-api")
	definitions := filepath.Join(strings.TrimSpace(string(testutil.Must(list.Output()))), "core/config/crd/bases")
	m.runKubectl(t, "create", "-f", filepath.Join(definitions, "cluster.x-k8s.io_machines.yaml"),
		"-f", filepath.Join(definitions, "runtime.cluster.x-k8s.io_extensionconfigs.yaml"))

	config := m.RESTConfig()
	m.machines = dynamic.NewForConfigOrDie(config).Resource(clusterv1.GroupVersion.WithResource("machines")).Namespace("default")
	// The apiserver validates install.yaml, apart from the objects of cert-manager. No controller acts on it.
	documents := strings.Split(string(testutil.Must(os.ReadFile(filepath.Join(examples, "capi-extension/install.yaml")))), "---\n")
	documents = slices.DeleteFunc(documents, func(text string) bool { return strings.Contains(text, "cert-manager.io/v1") })
	manifest := filepath.Join(m.directory, "install.yaml")
	testutil.NoError(t, os.WriteFile(manifest, []byte(strings.Join(documents, "---\n")), 0o600))
	lab.WaitUntil(t, "the installation", func(ctx context.Context) error {
		_, err := m.machines.List(ctx, metav1.ListOptions{})
		return errors.Join(err, m.callKubectl(ctx, "apply", "-f", manifest, "-f", filepath.Join(examples, "capi-extension/rbac.yaml")))
	})
	config.BearerToken = m.createToken(t, "quorate-system", "capi-extension")
	certificate, key, err := certutil.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	testutil.NoError(t, err)
	for name, data := range map[string][]byte{"kubeconfig": encodeKubeconfig(config), "tls.crt": certificate, "tls.key": key} {
		testutil.NoError(t, os.WriteFile(filepath.Join(m.directory, name), data, 0o600))
	}
	tlsConfig := &tls.Config{RootCAs: testutil.Must(certutil.NewPoolFromBytes(certificate))}
	m.https = &http.Client{Timeout: hookTimeout, Transport: &http.Transport{TLSClientConfig: tlsConfig}}
	return m
}

func (m *managementCluster) runKubectl(t *testing.T, args ...string) {
	t.Helper()
	testutil.NoError(t, m.callKubectl(t.Context(), args...))
}

func (m *managementCluster) callKubectl(ctx context.Context, args ...string) error {
	args = append(args, "--kubeconfig", m.Kubeconfig, "--cache-dir", filepath.Join(m.directory, "cache"))
	if output, err := exec.CommandContext(ctx, m.kubectl, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("kubectl %v: %w\n%s", args, err, output)
	}
	return nil
}

func (m *managementCluster) createToken(t *testing.T, namespace, serviceAccount string) string {
	accounts := m.Client().CoreV1().ServiceAccounts(namespace)
	token, err := accounts.CreateToken(t.Context(), serviceAccount, &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	testutil.NoError(t, err)
	return token.Status.Token
}

func encodeKubeconfig(c *rest.Config) []byte {
	return testutil.Must(clientcmd.Write(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"c": {Server: c.Host, TLSServerName: c.ServerName, CertificateAuthorityData: c.CAData}},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{
			"c": {Token: c.BearerToken, ClientCertificateData: c.CertData, ClientKeyData: c.KeyData},
		},
		Contexts: map[string]*clientcmdapi.Context{"c": {Cluster: "c", AuthInfo: "c"}}, CurrentContext: "c",
	}))
}

// registerWorkloadCluster stores the kubeconfig of the cluster "prod", as Cluster API does.
func (m *managementCluster) registerWorkloadCluster(t *testing.T, config *rest.Config) {
	secret := &corev1.Secret{Name: "prod-kubeconfig", Data: map[string][]byte{"value": encodeKubeconfig(config)}}
	testutil.Must(m.Client().CoreV1().Secrets("default").Create(t.Context(), secret, metav1.CreateOptions{}))
}

// startUpdate creates the Machine of a node in the state in which Cluster API calls UpdateMachine, and returns that request.
func (m *managementCluster) startUpdate(t *testing.T, nodeName string, isControlPlane bool) *hooks.UpdateMachineRequest {
	machine := clusterv1.Machine{
		APIVersion: clusterv1.GroupVersion.String(), Kind: "Machine", Namespace: "default", Name: "machine-" + nodeName,
		Labels:      map[string]string{},
		Annotations: map[string]string{clusterv1.UpdateInProgressAnnotation: "", runtimev1.PendingHooksAnnotation: "UpdateMachine"},
		Spec: clusterv1.MachineSpec{
			ClusterName: "prod", Version: lab.New, Bootstrap: newBootstrap("KubeadmConfig"),
			InfrastructureRef: clusterv1.ContractVersionedObjectReference{APIGroup: "lab.test", Kind: "LabMachine", Name: nodeName},
		},
	}
	if isControlPlane {
		machine.Labels[clusterv1.MachineControlPlaneLabel] = ""
	}
	object := &unstructured.Unstructured{Object: testutil.Must(runtime.DefaultUnstructuredConverter.ToUnstructured(&machine))}
	object = testutil.Must(m.machines.Create(t.Context(), object, metav1.CreateOptions{}))
	object.Object["status"] = map[string]any{"nodeRef": map[string]any{"name": nodeName}}
	testutil.Must(m.machines.UpdateStatus(t.Context(), object, metav1.UpdateOptions{}))
	return &hooks.UpdateMachineRequest{Desired: hooks.UpdateMachineRequestObjects{Machine: machine}} // It has no UID and no status.
}

func newBootstrap(kind string) clusterv1.Bootstrap {
	return clusterv1.Bootstrap{
		ConfigRef: clusterv1.ContractVersionedObjectReference{APIGroup: "bootstrap.cluster.x-k8s.io", Kind: kind, Name: "bootstrap"},
	}
}

// replica is a process of examples/capi-extension.
type replica struct {
	management              *managementCluster
	address, metricsAddress string
	logPath                 string
	kill                    func()
}

func (m *managementCluster) startReplica(t *testing.T, args ...string) *replica {
	r := &replica{management: m, logPath: filepath.Join(t.TempDir(), "log")}
	r.address, r.metricsAddress = testutil.ReserveAddress(t), testutil.ReserveAddress(t)
	logFile := testutil.Must(os.Create(r.logPath))
	defer logFile.Close()
	cmd := exec.Command(m.program, append([]string{
		"--image", extensionImage, "--listen", r.address, "--metrics-address", r.metricsAddress,
		"--cert-dir", m.directory, "--kubeconfig", filepath.Join(m.directory, "kubeconfig"),
	}, args...)...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = logFile, logFile, testutil.NewParentDeathAttributes()
	testutil.NoError(t, cmd.Start())
	r.kill = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	t.Cleanup(func() {
		r.kill()
		if t.Failed() {
			t.Logf("log of the replica at %s:\n%s", r.address, r.readLog())
		}
	})
	lab.WaitUntil(t, "the extension's discovery", func(ctx context.Context) error {
		return r.callHook(ctx, hooks.Discovery, "", &hooks.DiscoveryRequest{}, &hooks.DiscoveryResponse{})
	})
	return r
}

func (r *replica) readLog() string { return string(testutil.Must(os.ReadFile(r.logPath))) }

// fetchMonitoring returns the status and the body of /metrics or /healthz.
func (r *replica) fetchMonitoring(t *testing.T, path string) string {
	request := testutil.Must(http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+r.metricsAddress+path, nil))
	response, err := r.management.https.Do(request)
	testutil.NoError(t, err)
	defer response.Body.Close()
	return response.Status + "\n" + string(testutil.Must(io.ReadAll(response.Body)))
}

// callHook sends the request as Cluster API's client does.
func (r *replica) callHook(ctx context.Context, hook catalog.Hook, handlerName string, request, response any) error {
	hookCatalog := catalog.New()
	err := hooks.AddToCatalog(hookCatalog)
	url := "https://" + r.address + catalog.GVHToPath(testutil.Must(hookCatalog.GroupVersionHook(hook)), handlerName)
	body := bytes.NewReader(testutil.Must(json.Marshal(request)))
	result, sendErr := r.management.https.Do(testutil.Must(http.NewRequestWithContext(ctx, http.MethodPost, url, body)))
	if err := errors.Join(err, sendErr); err != nil {
		return err
	}
	defer result.Body.Close()
	if result.StatusCode != http.StatusOK {
		return fmt.Errorf("POST %s: %s", url, result.Status)
	}
	return json.NewDecoder(result.Body).Decode(response)
}

// pollUpdate calls UpdateMachine on the replicas in turn until the update has completed or failed, or shouldStop returns true.
// Each call must succeed within hookTimeout.
func pollUpdate(
	t *testing.T, request *hooks.UpdateMachineRequest, shouldStop func(message string) bool, replicas ...*replica,
) hooks.UpdateMachineResponse {
	t.Helper()
	var lastMessage string
	var longestCall time.Duration
	for index, start := 0, time.Now(); ; index++ {
		var response hooks.UpdateMachineResponse
		callStart := time.Now()
		testutil.NoError(t, replicas[index%len(replicas)].callHook(t.Context(), hooks.UpdateMachine, "update-machine", request, &response))
		if longestCall = max(longestCall, time.Since(callStart)); response.Message != lastMessage {
			t.Logf("%s after %.0f s: %s %s", request.Desired.Machine.Name, time.Since(start).Seconds(), response.Status, response.Message)
		}
		lastMessage = response.Message
		if response.RetryAfterSeconds == 0 || shouldStop != nil && shouldStop(response.Message) {
			t.Logf("%d calls in %.0f s; the longest took %v", index+1, time.Since(start).Seconds(), longestCall)
			return response
		}
		if time.Since(start) > 10*time.Minute {
			t.Fatalf("the update has not ended: %s", response.Message)
		}
		time.Sleep(500 * time.Millisecond)
	}
}

func containsText(text string) func(string) bool {
	return func(message string) bool { return strings.Contains(message, text) }
}

func expectFailure(t *testing.T, response hooks.UpdateMachineResponse, expected string) {
	t.Helper()
	if response.Status != hooks.ResponseStatusFailure || !strings.Contains(response.Message, expected) {
		t.Errorf("expected a Failure with %q, got %+v", expected, response)
	}
}

// deleteJournal deletes the ConfigMap that the message of a failed update names, so that the next call starts a new run.
func (m *managementCluster) deleteJournal(t *testing.T, response hooks.UpdateMachineResponse) {
	_, name, _ := strings.CutLast(response.Message, " ")
	testutil.NoError(t, m.Client().CoreV1().ConfigMaps("default").Delete(t.Context(), name, metav1.DeleteOptions{}))
}

func expectCompletion(t *testing.T, response hooks.UpdateMachineResponse) {
	t.Helper()
	if response.Status != hooks.ResponseStatusSuccess || response.RetryAfterSeconds != 0 {
		t.Fatalf("expected a completed update, got %+v", response)
	}
}

// killActiveReplica kills the one replica that has run a step, and returns the other.
func killActiveReplica(t *testing.T, first, second *replica) *replica {
	t.Helper()
	hasRun := func(r *replica) bool { return strings.Contains(r.readLog(), "create privileged pod") }
	if hasRun(first) == hasRun(second) {
		t.Fatalf("expected exactly one replica to have created a pod, got %t for both", hasRun(first))
	}
	if hasRun(second) {
		first, second = second, first
	}
	first.kill()
	return second
}

// startAPIServer starts an apiserver that accepts privileged pods, as kubeadm's does.
func startAPIServer(t *testing.T) *lab.APIServer {
	return lab.StartAPIServer(t, lab.APIServerOptions{Args: []string{"--allow-privileged"}})
}
