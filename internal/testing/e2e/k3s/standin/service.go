package standin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

const startTimeout = 3 * time.Minute

// taskStarter calls iterate at each interval until the service stops.
type taskStarter func(interval time.Duration, iterate func(context.Context) error)

// Restart stops the service, and starts it from the installed binary and the current configuration.
// It returns when the service is ready, or with the error with which it has exited.
func (m *Machine) Restart() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stop()
	m.startCount++
	_ = os.WriteFile(filepath.Join(m.StateDirectory(), "pid"), fmt.Append(nil, m.startCount), 0o600)
	err := m.start()
	if err == nil {
		return nil
	}
	m.stop()
	if delay := time.Duration(m.RestartDelay.Load()); delay > 0 {
		timer := time.AfterFunc(delay, func() { _ = os.WriteFile(filepath.Join(m.StateDirectory(), "restart"), nil, 0o600) })
		m.stopTasks = func() { timer.Stop() }
	}
	return err
}

// stop ends the service. The static pods of RKE2 outlive it.
func (m *Machine) stop() {
	m.stopTasks()
	m.stopTasks = func() {}
	if m.cluster.Program != "rke2" {
		m.killProcesses()
	}
}

func (m *Machine) killProcesses() {
	for _, name := range []string{"kube-apiserver", "kine", "etcd"} {
		m.killProcess(name)
	}
}

// PowerOff ends the service and all of the machine's processes.
func (m *Machine) PowerOff() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stop()
	m.killProcesses()
}

func (m *Machine) start() error {
	ctx, cancel := context.WithTimeout(m.cluster.tb.Context(), startTimeout)
	defer cancel()
	f, flagsErr := m.loadFlags()
	release, releaseErr := ReadRelease(m.Path)
	if err := errors.Join(flagsErr, releaseErr); err != nil {
		return err
	}
	if err := m.unpack(release); err != nil {
		return err
	}
	if err := os.RemoveAll(m.manifestPath("kube-proxy")); err != nil {
		return err
	}
	tasksCtx, cancelTasks := context.WithCancel(context.Background())
	var tasks sync.WaitGroup
	m.stopTasks = func() {
		cancelTasks()
		tasks.Wait()
	}
	startTask := func(interval time.Duration, iterate func(context.Context) error) {
		tasks.Go(func() {
			for tasksCtx.Err() == nil {
				iterationCtx, cancel := context.WithTimeout(tasksCtx, 10*time.Second)
				_ = iterate(iterationCtx) // An apiserver or a member may be restarting.
				cancel()
				select {
				case <-tasksCtx.Done():
				case <-time.After(interval):
				}
			}
		})
	}
	if m.Args[0] == "server" {
		if err := m.startServer(ctx, f, release, startTask); err != nil {
			return err
		}
	}
	if !f.isTrue("disable-agent") {
		k := &kubelet{Machine: m, flags: f, version: release.Version}
		_ = k.sync(ctx) // The task retries, as when no apiserver is ready yet.
		startTask(300*time.Millisecond, k.sync)
	}
	return nil
}

// usesEmbeddedEtcd prefers the data of a member to any endpoint.
func (m *Machine) usesEmbeddedEtcd(f flags) bool {
	isRequested := f.isTrue("cluster-init") || f.last("server") != "" || m.cluster.Program == "rke2"
	return m.hasMemberData() || f.last("datastore-endpoint") == "" && isRequested
}

func (m *Machine) startServer(ctx context.Context, f flags, release Release, startTask taskStarter) error {
	kubernetesVersion, _, _ := strings.Cut(release.Version, "+")
	apiServerPath, exists := m.cluster.programPaths[kubernetesVersion]
	if !exists {
		return fmt.Errorf("the stand-in has no kube-apiserver %s", kubernetesVersion)
	}
	password, err := m.resolvePassword(f)
	if err := errors.Join(err, os.MkdirAll(m.ServerPath("db"), 0o700)); err != nil {
		return err
	}
	if password == "" {
		password = strings.ToLower(rand.Text())
	}
	var storageArgs []string
	if m.usesEmbeddedEtcd(f) {
		storageArgs, err = m.startEtcd(ctx, f, release, password, startTask)
	} else {
		storageArgs, err = m.startKine(ctx, f)
	}
	if err != nil {
		return err
	}
	if err := m.bootstrap(ctx, password); err != nil {
		return err
	}
	if err := m.writeManifests(f, release); err != nil || f.isTrue("disable-apiserver") {
		return err
	}
	return m.startAPIServer(ctx, f, append([]string{apiServerPath, "--version=" + release.Version}, storageArgs...))
}

// bootstrap reconciles the files with the datastore, and writes those that derive from them.
func (m *Machine) bootstrap(ctx context.Context, password string) error {
	client, err := m.connectDatastore()
	if err != nil {
		return err
	}
	defer client.Close()
	data, err := loadBootstrapData(ctx, client, password)
	if err != nil {
		return err
	}
	if data == nil {
		data = m.readOrGenerateFiles(password)
		err = saveBootstrapData(ctx, client, password, data)
	}
	if err := errors.Join(err, m.reconcileFiles(data)); err != nil {
		return err
	}
	return errors.Join(m.renewCertificates(), m.writeToken(password), m.writeKubeconfig())
}

// readOrGenerateFiles returns the bootstrap data of the first server.
func (m *Machine) readOrGenerateFiles(password string) bootstrapData {
	data := generateBootstrapData(password)
	for field, name := range bootstrapPaths {
		if content, err := os.ReadFile(m.ServerPath(name)); err == nil {
			data[field] = bootstrapFile{time.Now(), content}
		}
	}
	return data
}

func (m *Machine) startKine(ctx context.Context, f flags) (storageArgs []string, err error) {
	kine, err := m.startProcess("kine", m.cluster.programPaths["kine"], "--listen-address=unix://kine.sock",
		"--endpoint="+f.last("datastore-endpoint"), "--metrics-bind-address=0")
	if err != nil {
		return nil, err
	}
	return []string{"--etcd-servers=unix://" + m.ServerPath("kine.sock")}, kine.waitUntilReady(ctx, m.probeDatastore)
}

func (m *Machine) startAPIServer(ctx context.Context, f flags, commandLine []string) error {
	commandLine = append(commandLine,
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port="+f.last("https-listen-port"),
		"--endpoint-reconciler-type=none", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.43.0.0/16",
		"--tls-cert-file="+m.tlsPath("serving-kube-apiserver.crt"), "--tls-private-key-file="+m.tlsPath("serving-kube-apiserver.key"),
		"--client-ca-file="+m.tlsPath("client-ca.crt"), "--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file="+m.tlsPath("service.key"), "--service-account-signing-key-file="+m.tlsPath("service.key"),
		"--disable-admission-plugins=ServiceAccount,TaintNodesByCondition")
	for _, argument := range f["kube-apiserver-arg"] {
		commandLine = append(commandLine, "--"+argument)
	}
	apiServer, err := m.startProcess("kube-apiserver", commandLine...)
	if err != nil {
		return err
	}
	err = apiServer.waitUntilReady(ctx, func(ctx context.Context) error {
		client := m.Client().CoreV1().RESTClient()
		if err := client.Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error(); err != nil {
			return err
		}
		return client.Get().Resource("namespaces").Name("default").Do(ctx).Error()
	})
	m.isServing.Store(err == nil)
	return err
}
