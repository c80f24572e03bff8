package diagnose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/internal/rotationstate"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// machineState is the observed state of a [Machine].
type machineState struct {
	name string
	// nameFromCertificate means that Machine.Name is empty and name is from the kubelet's client certificate.
	nameFromCertificate bool
	// foreign means that the machine is a node of another cluster.
	foreign bool
	// err is set if the machine is unreachable.
	err error
	// k3s is nil unless the machine has a k3s or RKE2 service.
	k3s *k3sconfig.Installation

	certificates []certificate
	// loadedUses has one entry for each use of a certificate.
	loadedUses []loadedUse
	// hasCAKey means that ca.key exists. Without it kubeadm renews no certificate.
	hasCAKey bool
	// rotations names the credentials that have a rotation record.
	rotations []string

	hasKubelet       bool
	kubeletHealthErr error
	kubelet          kubeletInputs

	runtimeState
	// executableFindings are the findings about the artifacts that have a Path.
	executableFindings upgrade.Findings

	// mu guards the fields below.
	mu sync.Mutex
	// unreadablePaths lists the paths that may exist and could not be read.
	// readError is the error of the lowest of them, so that it does not depend on the order of reads.
	unreadablePaths []string
	readError       string
}

// mayBeClusterMachine is false only if the machine was read and has no Kubernetes files.
func (m *machineState) mayBeClusterMachine() bool {
	return m.err != nil || m.hasKubelet || m.k3s != nil || len(m.certificates)+len(m.pods)+len(m.unreadablePaths) > 0
}

// recordReadError reports whether err is not nil. It adds name to m.unreadablePaths unless the file does not exist.
func (m *machineState) recordReadError(name string, err error) (failed bool) {
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		m.mu.Lock()
		defer m.mu.Unlock()
		if len(m.unreadablePaths) == 0 || name < slices.Min(m.unreadablePaths) {
			m.readError = summarizeError(err)
		}
		m.unreadablePaths = append(m.unreadablePaths, name)
	}
	return err != nil
}

// observeMachine fills in m from machine. It reads the kubelet's configuration and
// the manifests first, because they give the paths and addresses of everything else.
func (o *observer) observeMachine(ctx context.Context, machine Machine, m *machineState) {
	h := machine.Host
	if _, err := h.Stat(ctx, kubernetesDir); errors.Is(err, fs.ErrPermission) {
		m.recordReadError(kubernetesDir, err)
		return
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		m.err = err
		return
	}
	isKubeadmMachine := machine.Service == "" && (machine.ManifestDir != "" || !o.upgrade.Kubeadm.IsZero())
	if !isKubeadmMachine && m.loadK3s(ctx, machine) {
		if m.k3s != nil {
			o.observeK3sMachine(ctx, machine, m)
		}
		return
	}
	config := m.readKubelet(ctx, h)
	if m.hasKubelet && o.upgrade.PatchesDir != "" {
		m.kubelet.patches = m.readTree(ctx, h, o.upgrade.PatchesDir, kubeletPatchPattern.MatchString)
	}
	if m.err != nil {
		return
	}
	resolved := machine.withDefaults(config)
	node := manifests.Node{Host: h, ManifestDir: resolved.ManifestDir, RuntimeEndpoint: resolved.RuntimeEndpoint}
	m.readManifests(ctx, node)
	m.verifyExplicitDirectories(ctx, machine)
	rotations, err := rotationstate.ListOnHost(ctx, h)
	if !m.recordReadError(rotationstate.Directory, err) {
		m.rotations = rotations
	}

	var tasks sync.WaitGroup
	o.startControlPlaneProbes(ctx, &tasks, machine, m.pods)
	m.readArtifacts(ctx, machine, o.upgrade.Artifacts)
	tasks.Go(func() { m.readCertificates(ctx, h, m.listCertificateDirs(machine)) })
	if m.hasKubelet {
		tasks.Go(func() { m.kubeletHealthErr = probeKubelet(ctx, h, config) })
		if o.upgrade.To.Minor >= failCgroupV1Minor {
			tasks.Go(func() { m.kubelet.cgroupV1 = m.detectCgroupV1(ctx, h) })
		}
		if o.upgrade.To.Minor >= runtimeConfigWarningMinor {
			tasks.Go(func() {
				supported, err := manifests.SupportsRuntimeConfig(ctx, node)
				m.lacksRuntimeConfig, m.runtimeConfigErr = err == nil && !supported, err
			})
		}
	}
	if m.hasKubelet || len(m.pods)+len(m.requiredImages) > 0 {
		m.readRuntime(ctx, node, o.upgrade.To)
	}
	tasks.Wait()
	if machine.Name == "" {
		m.setNameFromCertificate()
	}
}

// verifyExplicitDirectories records an error for a directory that the caller set and that does not exist.
func (m *machineState) verifyExplicitDirectories(ctx context.Context, machine Machine) {
	for _, dir := range []string{machine.ManifestDir, machine.CertificatesDir} {
		if dir == "" {
			continue
		}
		if _, err := machine.Host.Stat(ctx, dir); errors.Is(err, fs.ErrNotExist) {
			m.recordReadError(dir, errors.New("no such directory"))
		}
	}
}

// startControlPlaneProbes adds tasks that probe the apiservers among pods, and the etcd that they use.
func (o *observer) startControlPlaneProbes(ctx context.Context, tasks *sync.WaitGroup, machine Machine, pods []*staticPod) {
	for _, p := range pods {
		if identifyComponent(p.pod) != skew.APIServer {
			continue
		}
		if p.address = parseAdvertisedAddress(p.pod); p.address != "" {
			tasks.Go(func() {
				o.probeAPIServer(ctx, apiServer{address: p.address, node: machine.Name, fromManifest: true}, machine.Host.Dial)
			})
		}
		if flags := parsePodFlags(p.pod); o.cluster.Etcd == nil && flags["etcd-servers"] != "" {
			tasks.Go(func() { o.observeEtcdFromMachine(ctx, machine, flags) })
		}
	}
}

func (m *machineState) setNameFromCertificate() {
	for _, c := range m.certificates {
		if len(c.chain) > 0 {
			if name, ok := strings.CutPrefix(c.chain[0].Subject.CommonName, nodeUserPrefix); ok {
				m.name, m.nameFromCertificate = name, true
			}
		}
	}
}

// readConfigFile reads a file that gives the paths of other files. A connection error sets m.err,
// because treating it as a missing file would select the default paths.
func (m *machineState) readConfigFile(ctx context.Context, h host.Host, name string) (data []byte, ok bool) {
	data, err := host.ReadFile(ctx, h, name, maxFileSize)
	if err != nil && !host.Answered(err) {
		m.err = err
	}
	return data, !m.recordReadError(name, err)
}

// probeKubelet returns nil if the kubelet's /healthz succeeds or is disabled.
func probeKubelet(ctx context.Context, h host.Host, config kubeletConfig) error {
	ip, port := config.HealthzBindAddress, 10248
	if ip == "" || net.ParseIP(ip).IsUnspecified() {
		ip = "127.0.0.1"
	}
	if config.HealthzPort != nil {
		port = *config.HealthzPort
	}
	if port == 0 {
		return nil
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+net.JoinHostPort(ip, strconv.Itoa(port))+"/healthz", nil)
	if err != nil {
		return err
	}
	response, err := (&http.Transport{DialContext: h.Dial, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("/healthz returned %s", response.Status)
	}
	return nil
}

// readArtifacts checks the executables among the machine's artifacts, and collects the images for readRuntime.
func (m *machineState) readArtifacts(ctx context.Context, machine Machine, artifacts []Artifact) {
	for _, a := range artifacts {
		switch {
		case !a.appliesTo(machine):
		case a.Image != "":
			m.requiredImages = append(m.requiredImages, a)
		default:
			m.statExecutable(ctx, machine.Host, a)
		}
	}
}

func (m *machineState) statExecutable(ctx context.Context, h host.Host, a Artifact) {
	f := upgrade.Finding{Severity: upgrade.Critical, Class: upgrade.Invalid, Subject: a.Path, Hint: "install the executable at this path"}
	switch file, err := h.Stat(ctx, a.Path); {
	case errors.Is(err, fs.ErrNotExist):
		f.Reason, f.Message = ReasonArtifactMissing, "the file does not exist, and is required for "+a.purpose()
	case !m.recordReadError(a.Path, err) && (!file.Mode.IsRegular() || file.Mode&0o111 == 0 || file.Size == 0):
		f.Reason, f.Message = ReasonArtifactBroken, "the file is empty or not executable, and is required for "+a.purpose()
	default:
		return
	}
	m.executableFindings = append(m.executableFindings, f)
}

func (a Artifact) purpose() string { return cmp.Or(a.For, "the upgrade") }
