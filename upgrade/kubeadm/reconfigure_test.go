package kubeadm

import (
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
)

func decodeObject(t *testing.T, text string) (fields object) {
	t.Helper()
	testutil.NoError(t, yaml.Unmarshal([]byte(text), &fields))
	return fields
}

func TestReconfigure_ComputeDesired(t *testing.T) {
	const (
		kind      = "kind: ClusterConfiguration\n"
		scheduler = "scheduler: {extraArgs: [{name: v, value: '1'}]}\n"
		etcd      = "etcd: {local: {dataDir: /data}}\n"
		server    = "apiServer: {certSANs: [a], extraArgs: [{name: x, value: z}]}\n"
	)
	for given, expected := range map[string]string{
		"":                                    scheduler + etcd + server,
		scheduler + etcd:                      scheduler + etcd + server,
		"scheduler: {}":                       "scheduler: {}\n" + etcd + server,
		"scheduler:":                          "scheduler: {}\n" + etcd + server,
		"apiServer: {extraEnvs: [{name: A}]}": scheduler + etcd + "apiServer: {certSANs: [a], extraEnvs: [{name: A}]}",
		"etcd: {local: {extraArgs: [{name: a}]}}": scheduler + server + "etcd: {local: {dataDir: /data, extraArgs: [{name: a}]}}",
		"apiServer: {certSANs: [b]}":              "differ from kubeadm-config: apiServer.certSANs",
		"scheduler: {extraArg: [1]}":              "differ from kubeadm-config: scheduler.extraArg",
		"scheduler: text":                         "differ from kubeadm-config: scheduler",
		"etcd: {external: {caFile: /a}}":          "differ from kubeadm-config: etcd.external.caFile",
	} {
		actual, err := Reconfigure{Config: []byte(kind + given)}.computeDesired(decodeObject(t, kind+scheduler+etcd+server))
		if !strings.HasPrefix(expected, "differ") {
			testutil.NoError(t, err)
			testutil.ExpectEqual(t, given, decodeObject(t, kind+expected), actual)
		} else if err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%s: got %v, expected %q", given, err, expected)
		}
	}
}

func TestDiffClusterConfigurations_HidesVariables(t *testing.T) {
	diff, err := diffClusterConfigurations(
		decodeObject(t, "scheduler: {extraEnvs: [{name: A, value: first}, {name: B, value: second}]}"),
		decodeObject(t, "scheduler: {extraEnvs: [{name: A, value: third}, {name: B, value: second}]}"))
	testutil.NoError(t, err)
	if !strings.Contains(diff, "(hidden, changed)") ||
		strings.Contains(diff, "first") || strings.Contains(diff, "second") || strings.Contains(diff, "third") {
		t.Errorf("the diff is:\n%s", diff)
	}
}

func TestAddReconfiguredPod_ChangesOnlyConfiguredSettings(t *testing.T) {
	withFlags := func(flags ...string) manifests.Manifest {
		const command = "    - kube-scheduler\n"
		return loadManifest(t, "v1.36.8", scheduler, command, command+"    - --"+strings.Join(append(flags, "last=1"), "\n    - --")+"\n")
	}
	plan := nodePlan{Changes: map[string]manifestChange{}, files: map[string][]byte{}}
	testutil.NoError(t, plan.addReconfiguredPod(scheduler,
		withFlags("changed=old", "removed=old", "edited=local", "added-locally=local"),
		withFlags(),
		withFlags("changed=old", "removed=old", "edited=old", "never-applied=old"),
		withFlags("changed=new", "added=new", "edited=old", "never-applied=old")))
	expected := withFlags("changed=new", "added=new", "edited=local", "added-locally=local", "never-applied=old")
	actual := testutil.Must(manifests.Parse(plan.files[scheduler+".yaml"]))
	testutil.ExpectEqual(t, "the flags", podflags.Parse(expected.Pod(), scheduler), podflags.Parse(actual.Pod(), scheduler))
}

func TestAddReconfiguredPod_RejectsEncryptionFlag(t *testing.T) {
	const command = "    - kube-apiserver\n"
	current := loadManifest(t, "v1.36.8", apiServer)
	desired := loadManifest(t, "v1.36.8", apiServer, command, command+"    - --encryption-provider-config=/etc/keys.yaml\n")
	plan := nodePlan{Changes: map[string]manifestChange{}, files: map[string][]byte{}}
	err := plan.addReconfiguredPod(apiServer, current, current, current, desired)
	if err == nil || !strings.Contains(err.Error(), "--encryption-provider-config cannot be configured") {
		t.Errorf("got %v, expected the flag to be rejected", err)
	}
}

func TestAddReconfiguredPod_KeepsTokensValid(t *testing.T) {
	withFlags := func(flags string) manifests.Manifest {
		const indent = "\n    - "
		flags = strings.NewReplacer(" ", indent, "issuer", issuerFlag, "audiences", audiencesFlag).Replace(flags)
		return loadManifest(t, "v1.36.8", apiServer,
			issuerFlag+"=https://new.example"+indent+issuerFlag+"=https://earlier.example", flags)
	}
	for _, c := range []struct{ before, after, expectedError string }{
		{"issuer=old", "issuer=new", `must keep "old", the issuer`},
		{"issuer=old audiences=a", "issuer=new audiences=a", `must keep "old", the issuer`},
		{"issuer=old", "issuer=new issuer=old", `must be one of ["old"]`},
		{"issuer=old issuer=new", "issuer=new", `must keep "old", the issuer`},
		{"issuer=old", "issuer=old issuer=new", ""},
		{"issuer=old issuer=new", "issuer=new issuer=old", ""},
		{"issuer=new issuer=old", "issuer=new", ""},
		{"issuer=old", "issuer=old audiences=a", `must keep one of ["old"], the audiences`},
		{"issuer=old audiences=a", "issuer=old", `must keep one of ["a"], the audiences`},
		{"issuer=old", "issuer=old audiences=a,old", ""},
	} {
		current, plan := withFlags(c.before), nodePlan{Changes: map[string]manifestChange{}, files: map[string][]byte{}}
		err := plan.addReconfiguredPod(apiServer, current, current, current, withFlags(c.after))
		if (err == nil) != (c.expectedError == "") || err != nil && !strings.Contains(err.Error(), c.expectedError) {
			t.Errorf("from %q to %q: got %v, expected %q", c.before, c.after, err, c.expectedError)
		}
	}
}
