package kubeadm

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	apiversion "k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// checkVersion fails unless the running process of pod reports the target version.
func (n Node) checkVersion(ctx context.Context, info nodeInfo, pod string) error {
	running, err := n.fetchRunningVersion(ctx, info, pod)
	if err == nil && !running.Matches(n.To.Release()) {
		return upgrade.Errorf(upgrade.Failed, ReasonWrongVersion, "the process reports version %s, expected %s", running, n.To).
			On(pod).WithHint("check that the image contains the version in its tag")
	}
	return err
}

// fetchRunningVersion reads the apiserver's /version, or executes another component's binary in its running container.
func (n Node) fetchRunningVersion(ctx context.Context, info nodeInfo, pod string) (skew.Version, error) {
	if pod == apiServer {
		return n.fetchAPIServerVersion(ctx, info)
	}
	sandboxes, err := manifests.ObservePods(ctx, n.staticPods(info))
	if err != nil {
		return skew.Version{}, err
	}
	for _, sandbox := range sandboxes {
		if container, _ := sandbox.Latest(pod); container.Running && sandbox.Name == pod+"-"+info.Name {
			output, err := manifests.Exec(ctx, n.staticPods(info), container, pod, "--version")
			if err != nil {
				return skew.Version{}, err
			}
			return skew.ParseKubernetes(strings.TrimPrefix(string(output), "Kubernetes "))
		}
	}
	return skew.Version{}, upgrade.Errorf(upgrade.Blocked, manifests.ReasonPodStarting, "the container is not running").On(pod)
}

func (n Node) fetchAPIServerVersion(ctx context.Context, info nodeInfo) (skew.Version, error) {
	server, err := n.fetchAPIServerInstance(ctx, info)
	return server.Version, err
}

// fetchAPIServerInstance returns the version of the node's apiserver, and the older one that it emulates.
func (n Node) fetchAPIServerInstance(ctx context.Context, info nodeInfo) (server skew.Instance, err error) {
	client, err := n.newClientset(ctx, info)
	if err != nil {
		return server, err
	}
	return queryAPIServerInstance(ctx, client)
}

// queryAPIServerInstance is [Node.fetchAPIServerInstance] for the apiserver of client.
func queryAPIServerInstance(ctx context.Context, client kubernetes.Interface) (server skew.Instance, err error) {
	var version apiversion.Info
	body, err := client.CoreV1().RESTClient().Get().AbsPath("/version").MaxRetries(0).DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(body, &version)
	}
	if err != nil {
		return server, fmt.Errorf("read the apiserver's /version: %w", err)
	}
	server.Version, err = skew.ParseKubernetes(version.GitVersion)
	// The zero version results if the apiserver does not report the fields.
	if emulated, _ := skew.ParseKubernetes(version.EmulationMajor + "." + version.EmulationMinor); emulated.Minor < server.Version.Minor {
		server.Emulated = emulated
	}
	return server, err
}

// observeAPIServers queries every apiserver of the cluster for its version, because mirror pods lag behind.
func (n Node) observeAPIServers(ctx context.Context, info nodeInfo) (skew.Cluster, error) {
	config, err := n.loadRESTConfig(ctx, info)
	if err != nil {
		return nil, err
	}
	observation, err := diagnose.Observe(ctx, diagnose.Cluster{Config: config}, diagnose.Options{})
	if err != nil {
		return nil, err
	}
	return observation.Inventory().Of(skew.APIServer), nil
}

// mayRunTarget reports whether server runs the target or a later version, or its version is unknown.
func (n Node) mayRunTarget(server skew.Instance) bool {
	return server.Version.IsZero() || server.Version.AtLeast(n.To)
}
