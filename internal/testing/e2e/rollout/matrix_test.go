//go:build matrix

package rollout_test

import (
	"maps"
	"regexp"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/history"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
)

// setReleases sets the inventory to upgrade through releases, and to install the last one's kubelet.
func (i *installer) setReleases(t *testing.T, releases ...string) {
	t.Helper()
	target := releases[len(releases)-1]
	var via []object
	for _, release := range releases[:len(releases)-1] {
		via = append(via, object{"version": release, "kubeadm": lab.Binary(t, release, "kubeadm")})
	}
	i.writeFile(t, "upgrade.yaml", i.Node("cp1").ReadFile(t, lab.UpgradeConfigFor(target)))
	maps.Copy(i.inventory, object{
		"version": target, "kubeadm": lab.Binary(t, target, "kubeadm"), "via": via,
		"workers": formatNodes(t, i.Workers()), "onNode": object{"installKubelet": lab.SwitchKubeletScript(t, target)},
	})
}

func expectKubelets(t *testing.T, c *lab.Cluster, version string) {
	t.Helper()
	for name, state := range listKubeletStates(t, c) {
		expectEqual(t, "the kubelet of "+name, version, state)
	}
}

// Each hop starts from a new cluster whose second node has joined, with extra arguments and a patch.
// It needs neither --keep-edits nor --discard-edit, which shows that edit detection has no false positive.
func TestMatrix_EachHop(t *testing.T) {
	for index, to := range lab.Releases[1:] {
		from := lab.Releases[index]
		t.Run(from+" to "+to, func(t *testing.T) {
			c := lab.Start(t, lab.Options{
				ControlPlanes: 2, Workers: 1, Addons: true, Releases: lab.Releases, Version: from,
				ClusterConfiguration: ecdsaKeysConfig + "\napiServer: {extraArgs: [" +
					"{name: api-audiences, value: 'https://kubernetes.default.svc.cluster.local'}, {name: api-audiences, value: example}]}",
				Patches: map[string]string{
					"kube-scheduler+merge.yaml":       "metadata: {annotations: {example.test/patched: yes-it-is}}",
					"kubeletconfiguration+merge.yaml": "containerLogMaxFiles: 7",
				},
			})
			i := newInstaller(t, c)
			i.setReleases(t, to)
			c.Kubectl(t, "-n=kube-system", "set", "env", "daemonset/kube-proxy", "FTP_PROXY=own.test")
			c.WaitSystemPods(t)
			i.run(t, 0, nil)
			expectContains(t, c.Kubectl(t, "-n=kube-system", "get", "daemonset/kube-proxy", "-o=yaml"), "own.test", "kube-proxy:"+to)
			etcdVersion := testbin.Etcd36
			if to == lab.New {
				etcdVersion = testbin.Etcd37
			}
			expectVersions(t, c, to, etcdVersion)
			expectKubelets(t, c, to)
		})
	}
}

func TestMatrix_AfterKubeadmUpgrade(t *testing.T) {
	c := lab.Start(t, lab.Options{Releases: lab.Releases, ClusterConfiguration: ecdsaKeysConfig})
	c.WaitSystemPods(t)
	c.Node("cp1").Run(t, lab.Binary(t, lab.Releases[1], "kubeadm"), "upgrade", "apply", "--config", lab.UpgradeConfigFor(lab.Releases[1]))
	i := newInstaller(t, c)
	i.setReleases(t, lab.Releases[2:]...)
	i.run(t, 0, nil)
	expectUpgraded(t, c)
	expectKubelets(t, c, lab.New)
}

func TestMatrix_ClusterWithHistoryThroughAllHops(t *testing.T) {
	c := lab.Start(t, lab.Options{
		ControlPlanes: 3, Workers: 2, Addons: true, Releases: lab.Releases, EtcdVersion: testbin.Etcd36Early,
		ClusterConfiguration: ecdsaKeysConfig,
	})
	history.Apply(t, c)
	i := newInstaller(t, c)
	i.setReleases(t, lab.Releases[1:]...)

	before := listContainers(t, c)
	expectContains(t, i.run(t, 1, nil), append(history.Edits, "w2: kubelet:containerLogMaxFiles")...)
	expectContains(t, i.run(t, 1, nil, "--dry-run"), history.Edits...)
	// With no edit on a worker, the preflight passes, and the inspection of the control plane rejects the run.
	expectContains(t, i.run(t, 1, nil, "--discard-edit=kubelet:containerLogMaxFiles"), "cp3: ", "etcd:volume/etcd-data", "kube-proxy:--v")

	// Only the last release's etcd rejects this flag.
	config := c.Kubectl(t, "-n=kube-system", "get", "configmap/kubeadm-config", "-o=yaml")
	replaceConfig := func(text string) {
		i.writeFile(t, "kubeadm-config.yaml", regexp.MustCompile(`(?m)^  resourceVersion:.*\n`).ReplaceAllString(text, ""))
		c.Kubectl(t, "replace", "-f", i.resolvePath("kubeadm-config.yaml"))
	}
	replaceConfig(strings.Replace(config, "dataDir:",
		"extraArgs: [{name: experimental-compaction-batch-limit, value: '500'}]\n        dataDir:", 1))
	expectContains(t, i.run(t, 1, nil, "--keep-edits"), "experimental-compaction-batch-limit")
	replaceConfig(config)
	expectEqual(t, "the containers after the rejections", before, listContainers(t, c))

	// The first run is killed in the second hop, and aborted.
	// The next is a new run without --keep-edits, and is killed in the third hop.
	out := i.run(t, statusKilled, newKillTrigger(t, lab.Releases[2]+": control plane 2/3: renew"), "--keep-edits")
	out += i.run(t, 1, nil, "--abort")
	out += i.run(t, statusKilled, newKillTrigger(t, "acting   control plane 1/3: swap"))
	out += i.run(t, 0, nil)

	expectUpgraded(t, c)
	expectKubelets(t, c, lab.New)
	history.Verify(t, c)
	for _, n := range c.Nodes() {
		expectEqual(t, "the drains of "+n.Name, 1, len(regexp.MustCompile(`acting .* cordon node `+n.Name).FindAllString(out, -1)))
	}
}
