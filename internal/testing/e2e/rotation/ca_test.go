package rotation_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io/fs"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/history"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/replace"
	"github.com/quorate-go/quorate/upgrade/rotate"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func newCASteps(c *lab.Cluster, phase rotate.Phase) []upgrade.Step {
	return newRotation(c, phase, allCAs...).Steps()
}

// TestRotation_CAGuards_Long checks each rejection around one rotation.
func TestRotation_CAGuards_Long(t *testing.T) {
	c := lab.Start(t, lab.Options{Workers: 1, ClusterConfiguration: ecdsaKeysConfig})
	first := c.Node("cp1")
	startAggregatedAPI(t, c)
	old, manifests := copyPKI(t, c), readManifests(t, c)
	expectStartGuards(t, c)
	startPodWithKubeconfig(t, c)
	keyCluster{c}.startPodWithToken(t)

	testutil.NoError(t, runSteps(t, newCASteps(c, rotate.Start)))
	old.expectAccepted(t, c, true, true)
	copyPKI(t, c).expectAccepted(t, c, true, true)
	expectRotationCount(t, c, false, len(allCAs))
	expectRotationCount(t, c, true, len(allCAs))
	expectOtherRecipesRejected(t, c)
	expectDependentsRejected(t, c, old)
	expectPodsRejected(t, c)

	first.Run(t, "kubeadm", "init", "phase", "upload-certs", "--upload-certs", "--config", lab.KubeadmConfig)
	testutil.NoError(t, runSteps(t, newCASteps(c, rotate.Complete)))
	expectEnded(t, c, old, manifests)
	old.expectServersVerified(t, c)
	if response := c.Kubectl(t, "get", "--raw", aggregatedAPIPath); !strings.Contains(response, `"front-proxy-ca@`) {
		t.Errorf("the aggregated API did not receive a certificate of the new CA: %s", response)
	}
	if names := c.Kubectl(t, "-n=kube-system", "get", "secrets", "-o=name"); strings.Contains(names, "kubeadm-certs") {
		t.Errorf("the uploaded CAs still exist: %s", names)
	}
}

// startPodWithKubeconfig starts, or restarts, a pod that mounts cp1's admin.conf, as kube-vip does.
func startPodWithKubeconfig(t *testing.T, c *lab.Cluster) {
	t.Helper()
	n := c.Node("cp1") // Its kubectl uses the current admin.conf.
	n.WriteFile(t, "/run/vip.yaml", `{apiVersion: v1, kind: Pod, metadata: {name: vip}, spec: {nodeName: cp1,
terminationGracePeriodSeconds: 1, volumes: [{name: config, hostPath: {path: /etc/kubernetes/admin.conf}}],
containers: [{name: main, image: "`+lab.PauseImage+`", volumeMounts: [{name: config, mountPath: /admin.conf}]}]}}`)
	lab.WaitUntil(t, "the pod to be created", func(ctx context.Context) error {
		return n.Command(ctx, "sh", "-c", "kubectl delete pod vip --ignore-not-found && kubectl create -f - </run/vip.yaml").Run()
	})
	n.Run(t, "kubectl", "wait", "--for=condition=Ready", "--timeout=2m", "pod/vip")
}

// expectStartGuards checks the rejections before a rotation, and that they and a plan change no file.
func expectStartGuards(t *testing.T, c *lab.Cluster) {
	first, before := c.Node("cp1"), hashFiles(t, c)
	first.Run(t, "mv", pkiDirectory+"etcd/ca.key", "/var/lib/ca.key")
	expectRejected(t, newCASteps(c, rotate.Start), rotate.ReasonNotRotatable, "etcd/ca.key")
	first.Run(t, "mv", "/var/lib/ca.key", pkiDirectory+"etcd/ca.key")

	incomplete := newRotation(c, rotate.Start, allCAs...)
	incomplete.Workers = nil
	expectRejected(t, incomplete.Steps(), kubeadm.ReasonWrongInventory, "w1")

	unreachable := newRotation(c, rotate.Start, allCAs...)
	unreachable.Workers[0].Host = c.Node("w1").SSHHost(t, lab.SudoUser)
	c.Node("w1").Partition(t)
	expectRejected(t, unreachable.Steps(), kubeadm.ReasonPeerDown, "w1")
	c.Node("w1").EndPartition(t)

	expectRejected(t, newCASteps(c, rotate.Complete), upgrade.ReasonBadInput, "no rotation of ca")
	plan, err := upgrade.Pipeline{Steps: newCASteps(c, rotate.Start)}.Plan(t.Context())
	if t.Log(plan); err != nil {
		t.Errorf("Plan: %v", err)
	}
	if diff := cmp.Diff(before, hashFiles(t, c)); diff != "" {
		t.Errorf("a rejected run changed files:\n%s", diff)
	}
}

func expectOtherRecipesRejected(t *testing.T, c *lab.Cluster) {
	first, before := c.Node("cp1"), hashFiles(t, c)
	options := kubeadm.Options{To: testutil.Must(skew.ParseKubernetes(lab.New)), Kubeadm: lab.Binary(t, lab.New, "kubeadm"), StateDir: "/var/lib/quorate"}
	rolling := newRotation(c, rotate.Start).Rolling
	hook := func(context.Context) error { return errors.New("unexpected call of a hook") }
	for _, steps := range [][]upgrade.Step{
		kubeadm.Node{Host: first.Host(), Options: options}.Steps(),
		kubeadm.Cluster{Client: c.Client(), ControlPlanes: listMachines(c.ControlPlanes()), Options: options}.Steps(),
		kubeadm.Renew{Rolling: rolling}.Steps(),
		kubeadm.Reconfigure{Rolling: rolling, Edit: func(config map[string]any) error {
			config["scheduler"] = map[string]any{"extraArgs": []any{map[string]any{"name": "v", "value": "1"}}}
			return nil
		}}.Steps(),
		replace.Replacement{
			Client: c.Client(), Old: "cp1", New: "cp2", Delete: hook,
			Etcd: testutil.Must(etcdutil.New(testutil.Must(etcdutil.KubeadmConfig(t.Context(), first.Host(), "")))),
			Join: etcdutil.Newcomer{PeerURL: "https://198.18.0.12:2380"},
			Gone: func(ctx context.Context) (bool, error) { return false, hook(ctx) },
		}.Steps(),
	} {
		expectRejected(t, steps, upgrade.ReasonRotationInProgress)
	}
	if diff := cmp.Diff(before, hashFiles(t, c)); diff != "" {
		t.Errorf("a rejected recipe changed files:\n%s", diff)
	}
}

// expectDependentsRejected checks that a Secret and a file which need an old CA each prevent its removal.
func expectDependentsRejected(t *testing.T, c *lab.Cluster, old pkiCopy) {
	first := c.Node("cp1")
	c.Kubectl(t, "create", "secret", "generic", "etcd-client", "--from-literal=ca.crt="+old.roots[rotate.EtcdCA])
	first.Run(t, "cp", c.Kubeconfig(), "/etc/kubernetes/konnectivity.conf") // The lab's copy is still from the old CA.
	expectRejected(t, newCASteps(c, rotate.Complete), rotate.ReasonCredentialInUse,
		"Secret default/etcd-client", "cp1:/etc/kubernetes/konnectivity.conf")
	c.Kubectl(t, "annotate", "secret/etcd-client", "quorate.io/ignore-in-rotation=true")
	first.Run(t, "rm", "/etc/kubernetes/konnectivity.conf")

	first.Run(t, "cp", "/etc/kubernetes/super-admin.conf", "/var/lib/super-admin.conf")
	first.Run(t, "cp", c.Kubeconfig(), "/etc/kubernetes/super-admin.conf")
	expectRejected(t, newCASteps(c, rotate.Complete), rotate.ReasonCredentialInUse, "not switched", "super-admin.conf")
	first.Run(t, "cp", "/var/lib/super-admin.conf", "/etc/kubernetes/super-admin.conf")
}

// expectPodsRejected checks that a pod which started before the rotation prevents Complete while it may hold the old
// admin.conf, and while the apiserver sends no cross certificate.
func expectPodsRejected(t *testing.T, c *lab.Cluster) {
	expectRejected(t, newCASteps(c, rotate.Complete), rotate.ReasonCredentialInUse, "admin.conf", "default/vip")
	startPodWithKubeconfig(t, c)

	first := c.Node("cp1")
	chain, oldRoot := first.ReadFile(t, pkiDirectory+"apiserver.crt"), splitPEM(first.ReadFile(t, pkiDirectory+"ca.crt"))[1]
	serveChain := func(content string, isValidForOldRoot bool) {
		first.WriteFile(t, pkiDirectory+"apiserver.crt", content)
		lab.WaitUntil(t, "the apiserver to reload its certificate", func(context.Context) error {
			status := sendRequest(t, first, "https://"+first.IP+":6443/livez", tls.Certificate{}, oldRoot, nil)
			if (status == "200 OK") != isValidForOldRoot {
				return errors.New(status)
			}
			return nil
		})
	}
	serveChain(splitPEM(chain)[0], false)
	expectRejected(t, newCASteps(c, rotate.Complete), rotate.ReasonCredentialInUse, "cross certificate", "default/holder")
	serveChain(chain, true)
}

// interruptingHost interrupts the first replacement of each certificate and key between the two renames.
type interruptingHost struct {
	host.Host
	interrupted *sync.Map
}

func (h interruptingHost) Run(ctx context.Context, cmd host.Command) ([]byte, error) {
	if cmd.Path != "sh" || len(cmd.Args) != 7 || !strings.HasPrefix(cmd.Args[1], "mv ") {
		return h.Host.Run(ctx, cmd)
	}
	if _, isRepeated := h.interrupted.LoadOrStore(cmd.Args[4], true); isRepeated {
		return h.Host.Run(ctx, cmd)
	}
	return nil, errors.Join(h.Rename(ctx, cmd.Args[3], cmd.Args[4]), errors.New("the connection was closed"))
}

// runWithCrashes runs a phase with a crash before and after every action.
func runWithCrashes(t *testing.T, c *lab.Cluster, phase rotate.Phase, check func(*testing.T)) {
	t.Helper()
	rotation, started := newRotation(c, phase, allCAs...), time.Now()
	rotation.ControlPlanes[0].Host = interruptingHost{rotation.ControlPlanes[0].Host, new(sync.Map)}
	steptest.Forward(t, steptest.World{Steps: rotation.Steps, Done: check})
	t.Logf("%s took %s with crashes", phase, time.Since(started))
}

func TestRotation_CACrashesInStartAndComplete_Long(t *testing.T) {
	c := lab.Start(t, lab.Options{Workers: 1, Addons: true}) // It has RSA keys.
	history.Apply(t, c)
	old, manifests := copyPKI(t, c), readManifests(t, c)
	runWithCrashes(t, c, rotate.Start, func(t *testing.T) { old.expectAccepted(t, c, true, true) })
	runWithCrashes(t, c, rotate.Complete, func(t *testing.T) { expectEnded(t, c, old, manifests) })
	history.Verify(t, c)
}

// stopAt returns steps, with a failure in place of the one whose name contains part.
func stopAt(steps []upgrade.Step, part string) []upgrade.Step {
	index := slices.IndexFunc(steps, func(step upgrade.Step) bool { return strings.Contains(step.Name(), part) })
	return append(steps[:index], upgrade.Gate("injected failure", func(context.Context) (upgrade.Findings, error) {
		return nil, upgrade.Errorf(upgrade.Failed, upgrade.ReasonAborted, "injected failure")
	}))
}

func TestRotation_CARevert_Long(t *testing.T) {
	c := lab.Start(t, lab.Options{
		ClusterConfiguration: ecdsaKeysConfig + "\napiServer: {extraArgs: [{name: kubelet-certificate-authority, value: " + pkiDirectory + "ca.crt}]}",
		KubeletConfiguration: "serverTLSBootstrap: true",
	})
	lab.WaitUntil(t, "the kubelet's serving certificate", func(ctx context.Context) error {
		c.Node("cp1").Run(t, "sh", "-c", "kubectl get csr -o name | xargs -r kubectl certificate approve")
		_, err := c.Node("cp1").Host().Stat(ctx, "/var/lib/kubelet/pki/kubelet-server-current.pem")
		return err
	})
	old, manifests := copyPKI(t, c), readManifests(t, c)
	testutil.NoError(t, runSteps(t, newCASteps(c, rotate.Start)))
	dropped := copyPKI(t, c)
	startPodWithKubeconfig(t, c)
	if err := runSteps(t, newCASteps(c, rotate.Revert)); !errors.Is(err, rotate.ReasonCredentialInUse) || !strings.Contains(err.Error(), "default/vip") {
		t.Errorf("expected an error that names the pod with the new admin.conf, got %v", err)
	}
	dropped.expectAccepted(t, c, true, false)
	startPodWithKubeconfig(t, c)
	runWithCrashes(t, c, rotate.Revert, func(t *testing.T) { expectEnded(t, c, dropped, manifests) })
	old.expectAccepted(t, c, true, true)

	t.Log("reverting a start that has failed before its restarts")
	c.Kubectl(t, "delete", "pod", "vip")
	if err := runSteps(t, stopAt(newCASteps(c, rotate.Start), "load the bundles")); !errors.Is(err, upgrade.ReasonAborted) {
		t.Fatalf("expected the injected failure, got %v", err)
	}
	expectRejected(t, newCASteps(c, rotate.Complete), upgrade.ReasonRotationInProgress, "is starting")
	testutil.NoError(t, runSteps(t, newCASteps(c, rotate.Revert)))
	old.expectAccepted(t, c, true, true)
	expectRotationCount(t, c, true, 0)
}

// TestSoak_CA injects the faults of the process into one phase, and a partition of the worker.
func TestSoak_CA(t *testing.T) {
	soak.Run(t, soak.Campaign{Name: "rotate-ca", Schedules: 6, Setup: func(t *testing.T, r *rand.Rand) soak.Fixture {
		c := lab.Start(t, lab.Options{Workers: 1, ClusterConfiguration: ecdsaKeysConfig})
		phase := []rotate.Phase{rotate.Start, rotate.Complete, rotate.Revert}[r.IntN(3)]
		dropped, manifests := copyPKI(t, c), readManifests(t, c)
		if phase != rotate.Start {
			testutil.NoError(t, runSteps(t, newCASteps(c, rotate.Start)))
		}
		if phase == rotate.Revert {
			dropped = copyPKI(t, c)
		}
		return soak.Fixture{
			Steps: func() []upgrade.Step { return newCASteps(c, phase) }, Actions: 30, Secrets: []string{"PRIVATE KEY"},
			StepTimeout: stepTimeout, Timeout: 10 * time.Minute,
			Faults: []soak.Fault{{Name: "partition", MaxDuration: 10 * time.Second, Inject: func(t *testing.T) func() {
				c.Node("w1").Partition(t)
				return func() { c.Node("w1").EndPartition(t) }
			}}},
			CheckResult: func(t *testing.T, err error) {
				_, recordErr := c.Node("cp1").Host().Stat(t.Context(), "/etc/kubernetes/rotation/ca.json")
				if err != nil && (phase == rotate.Start || !errors.Is(recordErr, fs.ErrNotExist)) { // A new run must finish the phase.
					testutil.NoError(t, runSteps(t, newCASteps(c, phase)))
				}
				if phase == rotate.Start {
					testutil.NoError(t, runSteps(t, newCASteps(c, rotate.Complete)))
				}
				expectEnded(t, c, dropped, manifests)
			},
		}
	}})
}
