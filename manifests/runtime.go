package manifests

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// runtimeTimeout bounds a call to the runtime that does not pull an image.
const runtimeTimeout = 15 * time.Second

// Pod is one sandbox of a static pod in the container runtime.
type Pod struct {
	// ID is the sandbox's ID.
	ID        string
	Namespace string
	// Name is the manifest's name, a dash, and the node's name.
	Name string
	// Hash is the kubelet's hash of the manifest. The mirror pod has the same value.
	Hash        string
	Annotations map[string]string
	// Up reports whether the sandbox is ready, which it is until the kubelet stops it.
	Up bool
	// Containers are in order of creation.
	Containers []Container

	created int64
}

// Container is one instance of a pod's container. Each restart creates a new instance.
type Container struct {
	ID   string
	Name string
	// Running and Exited are both false for a container that was never started.
	Running, Exited bool
	// Attempt is the number of restarts before this instance.
	Attempt int
	// Started and Finished use the node's clock.
	Started, Finished time.Time
	ExitCode          int
	// Message is the runtime's error message for a container that failed to start.
	Message string
	LogPath string
}

// Latest returns the newest instance of the named container.
func (p Pod) Latest(name string) (Container, bool) {
	for _, c := range slices.Backward(p.Containers) {
		if c.Name == name {
			return c, true
		}
	}
	return Container{}, false
}

func (p Pod) runningContainers() []Container {
	return slices.DeleteFunc(slices.Clone(p.Containers), func(c Container) bool { return !c.Running })
}

func (p Pod) isLive() bool { return p.Up || len(p.runningContainers()) > 0 }

// ObservePods returns the static pods in the node's runtime, including stopped ones, in order of creation.
// It needs neither an apiserver nor a kubelet.
func ObservePods(ctx context.Context, node Node) ([]Pod, error) {
	return withRuntime(node, func(r runtimeClient) ([]Pod, error) { return r.listPods(ctx, "") })
}

// Exec runs a program in a running container and returns its standard output.
func Exec(ctx context.Context, node Node, c Container, command ...string) ([]byte, error) {
	return withRuntime(node, func(r runtimeClient) ([]byte, error) { return r.execInContainer(ctx, c, command) })
}

// runtimeClient is a connection to a node's container runtime.
type runtimeClient struct {
	node    Node
	service cri.RuntimeServiceClient
	images  cri.ImageServiceClient
}

// withRuntime calls use with a pooled connection to the node's runtime.
func withRuntime[T any](node Node, use func(runtimeClient) (T, error)) (result T, err error) {
	node = node.withDefaults()
	address := runtimeAddress{node.Host, node.RuntimeEndpoint}
	conn, err := runtimeConnections.acquire(address)
	if err != nil {
		return result, err
	}
	// After an error the peer may be unresponsive, which gRPC does not detect.
	defer func() { runtimeConnections.release(address, conn, err == nil) }()
	return use(runtimeClient{node, cri.NewRuntimeServiceClient(conn), cri.NewImageServiceClient(conn)})
}

// useRuntime is [withRuntime] for a function without a result.
func useRuntime(node Node, use func(runtimeClient) error) error {
	_, err := withRuntime(node, func(r runtimeClient) (struct{}, error) { return struct{}{}, use(r) })
	return err
}

func dialGRPC(h host.Host, network, address string, transportCredentials credentials.TransportCredentials) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(transportCredentials),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16<<20)),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return h.Dial(ctx, network, address) }))
}

func (r runtimeClient) newUnreachableError(err error) error {
	return upgrade.Errorf(upgrade.Transient, ReasonRuntimeUnreachable, "%s", status.Convert(err).Message()).
		On(r.node.RuntimeEndpoint).WithHint("check that the container runtime is running, and that RuntimeEndpoint is its socket")
}

// listPods returns the static pods whose names begin with prefix.
func (r runtimeClient) listPods(ctx context.Context, prefix string) ([]Pod, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	sandboxes, err := r.service.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
	if err != nil {
		return nil, r.newUnreachableError(err)
	}
	var pods []Pod
	for _, s := range sandboxes.GetItems() {
		if s.GetAnnotations()["kubernetes.io/config.source"] != "file" || !strings.HasPrefix(s.GetMetadata().GetName(), prefix) {
			continue
		}
		containers, err := r.listContainers(ctx, s.GetId())
		if err != nil {
			return nil, r.newUnreachableError(err)
		}
		pods = append(pods, Pod{
			ID: s.GetId(), Namespace: s.GetMetadata().GetNamespace(), Name: s.GetMetadata().GetName(),
			Hash: s.GetMetadata().GetUid(), Annotations: s.GetAnnotations(),
			Up: s.GetState() == cri.PodSandboxState_SANDBOX_READY, Containers: containers, created: s.GetCreatedAt(),
		})
	}
	slices.SortFunc(pods, func(a, b Pod) int { return cmp.Compare(a.created, b.created) })
	return pods, nil
}

func (r runtimeClient) listContainers(ctx context.Context, sandboxID string) ([]Container, error) {
	list, err := r.service.ListContainers(ctx, &cri.ListContainersRequest{Filter: &cri.ContainerFilter{PodSandboxId: sandboxID}})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(list.GetContainers(), func(a, b *cri.Container) int { return cmp.Compare(a.GetCreatedAt(), b.GetCreatedAt()) })
	var containers []Container
	for _, listed := range list.GetContainers() {
		if listed.GetLabels()[trialLabel] != "" {
			continue
		}
		c, err := r.fetchContainer(ctx, listed.GetId())
		if err != nil {
			return nil, err
		}
		if c.ID != "" {
			containers = append(containers, c)
		}
	}
	return containers, nil
}

// fetchContainer returns the zero Container if the container has been removed.
func (r runtimeClient) fetchContainer(ctx context.Context, id string) (Container, error) {
	response, err := r.service.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: id})
	if status.Code(err) == codes.NotFound {
		return Container{}, nil
	}
	s := response.GetStatus()
	return Container{
		ID: s.GetId(), Name: s.GetMetadata().GetName(), Attempt: int(s.GetMetadata().GetAttempt()),
		Running: s.GetState() == cri.ContainerState_CONTAINER_RUNNING, Exited: s.GetState() == cri.ContainerState_CONTAINER_EXITED,
		Started: parseUnixNano(s.GetStartedAt()), Finished: parseUnixNano(s.GetFinishedAt()),
		ExitCode: int(s.GetExitCode()), Message: redact.String(s.GetMessage()), LogPath: s.GetLogPath(),
	}, err
}

func parseUnixNano(n int64) time.Time {
	if n == 0 {
		return time.Time{}
	}
	return time.Unix(0, n).UTC()
}

// isStillRunning reports whether the container with the ID and start time of c is running.
func (r runtimeClient) isStillRunning(ctx context.Context, c Container) (bool, error) {
	current, err := r.fetchContainer(ctx, c.ID)
	if err != nil {
		return false, r.newUnreachableError(err)
	}
	return current.Running && current.Started.Equal(c.Started), nil
}

func (r runtimeClient) execInContainer(ctx context.Context, c Container, command []string) ([]byte, error) {
	if len(command) == 0 {
		return nil, upgrade.BadInput("Exec: command must not be empty")
	}
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	out, err := r.service.ExecSync(ctx, &cri.ExecSyncRequest{ContainerId: c.ID, Cmd: command, Timeout: int64(runtimeTimeout.Seconds())})
	if err != nil {
		return nil, fmt.Errorf("run %s in container %s: %s", command[0], c.Name, status.Convert(err).Message())
	}
	if out.GetExitCode() != 0 {
		return nil, &host.ExitError{Path: command[0], Code: int(out.GetExitCode()), Stderr: string(out.GetStderr())}
	}
	return out.GetStdout(), nil
}
