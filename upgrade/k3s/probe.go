package k3s

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/version"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// probeTimeout bounds one request that does not read the datastore.
const probeTimeout = 10 * time.Second

const maxServerFileSize = 1 << 20

func (m machine) newNotServingError(format string, args ...any) error {
	return upgrade.Errorf(upgrade.Blocked, ReasonServerNotServing, format, args...).
		On(m.Name).WithHint("check the log of the machine's service")
}

// fetchPath sends one GET request for urlPath to the server's own apiserver.
func (m machine) fetchPath(ctx context.Context, urlPath string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	body, err := m.directClient.CoreV1().RESTClient().Get().AbsPath(urlPath).MaxRetries(0).DoRaw(ctx)
	if err != nil {
		return nil, m.newNotServingError("%s: %w", urlPath, kubeutil.RemoveLocalPort(err))
	}
	return body, nil
}

// fetchVersion returns the version of the machine's process, which need not be ready.
// It is the response to /version if the machine has an apiserver, and otherwise the Node's kubelet version.
func (m machine) fetchVersion(ctx context.Context) (skew.Version, error) {
	if !m.installation.HasAPIServer() {
		text, err := m.fetchKubeletVersion(ctx)
		if err != nil {
			return skew.Version{}, err
		}
		return skew.ParseKubernetes(text)
	}
	body, err := m.fetchPath(ctx, "/version")
	if err != nil {
		return skew.Version{}, err
	}
	var info version.Info
	if err := json.Unmarshal(body, &info); err != nil {
		return skew.Version{}, m.newNotServingError("/version: %w", err)
	}
	return skew.ParseKubernetes(info.GitVersion)
}

// fetchVersionIfReady is like fetchVersion, but fails for a server that is not ready or cannot read the datastore.
func (m machine) fetchVersionIfReady(ctx context.Context) (skew.Version, error) {
	ctx, cancel := context.WithTimeout(ctx, 3*probeTimeout)
	defer cancel()
	running, err := m.fetchVersion(ctx)
	if err != nil || !m.installation.HasAPIServer() {
		return running, err
	}
	readyzCtx, cancelReadyz := context.WithTimeout(ctx, probeTimeout)
	defer cancelReadyz()
	if err := kubeutil.CheckReadyz(readyzCtx, m.directClient.CoreV1().RESTClient()); err != nil {
		return skew.Version{}, m.newNotServingError("%w", err)
	}
	// A consistent read proves that the server reaches the datastore.
	if _, err := m.directClient.CoreV1().Nodes().List(ctx, metav1.ListOptions{Limit: 1}); err != nil {
		return skew.Version{}, m.newNotServingError("list the Nodes: %w", kubeutil.RemoveLocalPort(err))
	}
	return running, nil
}

func (m machine) fetchKubeletVersion(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*probeTimeout)
	defer cancel()
	node, err := m.directClient.CoreV1().Nodes().Get(ctx, m.Name, metav1.GetOptions{})
	if err != nil {
		return "", m.newNotServingError("get the Node: %w", kubeutil.RemoveLocalPort(err))
	}
	return node.Status.NodeInfo.KubeletVersion, nil
}

// fetchWithRetry calls fetch a second time if it fails, so that one lost request is not mistaken for a stopped machine.
func fetchWithRetry(ctx context.Context, fetch func(context.Context) (skew.Version, error)) (skew.Version, error) {
	if running, err := fetch(ctx); err == nil {
		return running, nil
	}
	return fetch(ctx)
}

// isRunningVersion reports whether a process of the expected version responds, ready or not.
func (m machine) isRunningVersion(ctx context.Context, expected skew.Version) bool {
	running, err := fetchWithRetry(ctx, m.fetchVersion)
	return err == nil && running.Matches(expected)
}

// checkReadyAtVersion returns nil if the machine is ready and runs the expected version.
func (m machine) checkReadyAtVersion(ctx context.Context, expected skew.Version) error {
	running, err := m.fetchVersionIfReady(ctx)
	if err == nil && !running.Matches(expected) {
		return m.newNotServingError("running version is %s, expected %s", running, expected)
	}
	return err
}

// fetchTrustDigests returns the digests of a server's CA certificates and published service account keys, by memo key.
// All of them are public, so the journal may store the digests. The map is empty for an agent.
func (m machine) fetchTrustDigests(ctx context.Context) (map[string]string, error) {
	digests := map[string]string{}
	if !m.isServer {
		return digests, nil
	}
	if m.installation.HasAPIServer() {
		keys, err := m.fetchPath(ctx, "/openid/v1/jwks")
		if err != nil {
			return nil, err
		}
		digests[memoSigningKeys] = fmt.Sprintf("%x", sha256.Sum256(keys))
	}
	for _, name := range caFileNames {
		data, err := host.ReadFile(ctx, m.Host, m.installation.ServerPath("tls/"+name), maxServerFileSize)
		if host.Answered(err) {
			return nil, upgrade.BadInput("read a CA of %s: %w", m.Name,
				err).WithHint("check the data directory, and that Machine.Host runs as root")
		} else if err != nil {
			return nil, err
		}
		withoutWhitespace := bytes.Join(bytes.Fields(data), nil)
		digests[name] = fmt.Sprintf("%x", sha256.Sum256(withoutWhitespace))
	}
	return digests, nil
}
