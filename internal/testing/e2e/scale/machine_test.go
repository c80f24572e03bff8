package scale

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net"
	"net/http"
	"os/exec"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/upgrade/host"
)

const kubeletConfig = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nstaticPodPath: /etc/kubernetes/manifests\n"

// machine is a [host.Host] in memory, with a kubeadm that succeeds and changes nothing.
type machine struct {
	name string
	// listeners are the machine's servers by address. dialable lists the test's own servers on loopback.
	listeners map[string]*bufconn.Listener
	dialable  []string

	mu    sync.Mutex
	files fstest.MapFS
	// upgradeCount is the number of calls of kubeadm upgrade node, without dry runs.
	upgradeCount int
}

func newMachine(name string, listeners map[string]*bufconn.Listener) *machine {
	return &machine{name: name, listeners: listeners, files: fstest.MapFS{
		"etc/kubernetes/manifests":          {Mode: fs.ModeDir},
		"var/lib/kubelet/config.yaml":       {Data: []byte(kubeletConfig)},
		"var/lib/kubelet/kubeadm-flags.env": {Data: []byte(`KUBELET_KUBEADM_ARGS=""`)},
	}}
}

func (m *machine) copyFiles() fstest.MapFS {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.files)
}

func (m *machine) Open(_ context.Context, name string) (io.ReadCloser, error) {
	return m.copyFiles().Open(name[1:])
}

func (m *machine) Stat(_ context.Context, name string) (host.File, error) {
	info, err := m.copyFiles().Stat(name[1:])
	if err != nil {
		return host.File{}, err
	}
	return host.File{Name: info.Name(), Size: info.Size(), Mode: info.Mode()}, nil
}

func (m *machine) ReadDir(_ context.Context, name string) (files []host.File, err error) {
	entries, err := m.copyFiles().ReadDir(name[1:])
	for _, entry := range entries {
		files = append(files, host.File{Name: entry.Name(), Mode: entry.Type()})
	}
	return files, err
}

func (m *machine) WriteFile(_ context.Context, name string, content io.Reader, _ host.WriteOptions) error {
	data, err := io.ReadAll(content)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.files[name[1:]] = &fstest.MapFile{Data: data}
	return err
}

func (m *machine) RemoveAll(_ context.Context, name string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.files, func(file string, _ *fstest.MapFile) bool { return strings.HasPrefix("/"+file+"/", name+"/") })
	return nil
}

func (*machine) MkdirAll(context.Context, string) error { return nil }

func (*machine) Rename(_ context.Context, from, _ string) error {
	return &fs.PathError{Op: "rename", Path: from, Err: fs.ErrInvalid}
}

func (*machine) FreeSpace(context.Context, string) (uint64, error) { return 1 << 40, nil }

func (m *machine) Run(_ context.Context, command host.Command) ([]byte, error) {
	switch line := path.Base(command.Path) + " " + strings.Join(command.Args, " "); {
	case line == "cat /proc/sys/kernel/random/boot_id":
		return []byte("boot-" + m.name), nil
	case line == "env ":
		return nil, nil
	case line == "kubeadm version --output=short":
		return []byte(lab.New), nil
	case strings.HasPrefix(line, "kubeadm upgrade node --dry-run"):
		const header = `[dryrun] Would write file "/var/lib/kubelet/config.yaml" with content:`
		return []byte(header + "\n" + kubeletConfig + "[upgrade] Done\n"), nil
	case strings.HasPrefix(line, "kubeadm upgrade node"):
		m.mu.Lock()
		defer m.mu.Unlock()
		m.upgradeCount++
		return nil, nil
	}
	return nil, &exec.Error{Name: command.Path, Err: exec.ErrNotFound}
}

func (m *machine) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	if listener := m.listeners[address]; listener != nil {
		return listener.DialContext(ctx)
	}
	if !slices.Contains(m.dialable, address) {
		return nil, fmt.Errorf("machine %s has no route to %s", m.name, address)
	}
	return new(net.Dialer).DialContext(ctx, network, address)
}

// startServers starts a kubelet's health endpoint, and a container runtime that runs the given static pod, if any.
func startServers(tb testing.TB, staticPod string) map[string]*bufconn.Listener {
	const bufferSize = 4 << 10
	runtimeListener, kubeletListener := bufconn.Listen(bufferSize), bufconn.Listen(bufferSize)
	runtimeServer := grpc.NewServer()
	cri.RegisterRuntimeServiceServer(runtimeServer, containerRuntime{staticPod: staticPod})
	cri.RegisterImageServiceServer(runtimeServer, containerRuntime{})
	kubeletServer := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusOK) })}
	var servers sync.WaitGroup
	servers.Go(func() { _ = runtimeServer.Serve(runtimeListener) })
	servers.Go(func() { _ = kubeletServer.Serve(kubeletListener) })
	tb.Cleanup(func() {
		runtimeServer.Stop()
		_ = kubeletServer.Close()
		servers.Wait()
	})
	return map[string]*bufconn.Listener{"/run/containerd/containerd.sock": runtimeListener, "127.0.0.1:10248": kubeletListener}
}

type containerRuntime struct {
	cri.UnimplementedRuntimeServiceServer
	cri.UnimplementedImageServiceServer
	staticPod string
}

func (r containerRuntime) ListPodSandbox(context.Context, *cri.ListPodSandboxRequest) (*cri.ListPodSandboxResponse, error) {
	if r.staticPod == "" {
		return &cri.ListPodSandboxResponse{}, nil
	}
	return &cri.ListPodSandboxResponse{Items: []*cri.PodSandbox{{
		Id: "sandbox", Metadata: &cri.PodSandboxMetadata{Name: r.staticPod},
		Annotations: map[string]string{"kubernetes.io/config.source": "file"},
	}}}, nil
}

func (containerRuntime) ListContainers(context.Context, *cri.ListContainersRequest) (*cri.ListContainersResponse, error) {
	return &cri.ListContainersResponse{Containers: []*cri.Container{{Id: "container"}}}, nil
}

func (containerRuntime) ContainerStatus(context.Context, *cri.ContainerStatusRequest) (*cri.ContainerStatusResponse, error) {
	return &cri.ContainerStatusResponse{Status: &cri.ContainerStatus{
		Id: "container", Metadata: &cri.ContainerMetadata{Name: "kube-apiserver"}, State: cri.ContainerState_CONTAINER_RUNNING,
	}}, nil
}

func (containerRuntime) RuntimeConfig(context.Context, *cri.RuntimeConfigRequest) (*cri.RuntimeConfigResponse, error) {
	return &cri.RuntimeConfigResponse{}, nil
}

func (containerRuntime) ImageStatus(context.Context, *cri.ImageStatusRequest) (*cri.ImageStatusResponse, error) {
	return &cri.ImageStatusResponse{Image: &cri.Image{Id: "image"}}, nil
}
