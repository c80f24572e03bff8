package skew_test

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/skew"
)

func TestPolicy_CheckFlags(t *testing.T) {
	const flag, gate = "critical FlagRemoved", "critical GateRejected"
	for _, tc := range []struct {
		component          skew.Component
		args, to, expected string
	}{
		{skew.APIServer, "kube-apiserver --cloud-provider=hunter2", "1.33.4", flag},
		{skew.APIServer, "--cloud_provider hunter2", "1.34", flag},
		{skew.APIServer, "--cloud-provider=external", "1.32.3", ""},
		{skew.ControllerManager, "--cloud-provider=external", "1.34.3", ""},
		{skew.Kubelet, "--container-runtime-endpoint=x", "1.34.3", ""},
		{skew.Etcd, "--experimental-initial-corrupt-check=true", "3.6.5", ""},
		{skew.Etcd, "-experimental-initial-corrupt-check", "3.7.0", flag},
		{skew.Etcd, "--feature-gates=KMSv2=true", "3.7.0", ""},
		{skew.Kubelet, "--feature-gates=NodeSwap=false", "1.33.4", ""},
		{skew.Kubelet, "--feature-gates=NodeSwap=true", "1.34.3", ""},
		{skew.Kubelet, "--feature-gates NodeSwap=false --feature-gates=A=true", "1.34.3", gate},
		{skew.APIServer, "--feature-gates=A=true,kube:KMSv2=True", "1.32.3", gate},
		{skew.APIServer, "--feature-gates=NodeSwap=false --emulated-version=1.33", "1.34.3", ""},
		{skew.APIServer, "--feature-gates=ElasticIndexedJob=true --emulated-version=1.33", "1.34.3", gate},
		{skew.Kubelet, "--pod-infra-container-image=hunter2", "1.35.0", flag},
		{skew.Kubelet, "--storage-driver-password=hunter2", "1.36.8", ""},
		{skew.Kubelet, "--storage-driver-password=hunter2", "1.37.4", flag},
		{skew.APIServer, "--feature-gates=ComponentSLIs=true", "1.35.0", gate},
		{skew.Kubelet, "--feature-gates=KubeletPSI=false", "1.35.12", ""},
		{skew.Kubelet, "--feature-gates=KubeletPSI=false", "1.36.8", gate},
		{skew.Kubelet, "--feature-gates=SidecarContainers=true", "1.36.8", ""},
		{skew.Kubelet, "--feature-gates=SidecarContainers=true", "1.37.4", gate},
		{skew.Kubelet, "--feature-gates=GracefulNodeShutdown=false,WindowsGracefulNodeShutdown=false", "1.34.3", ""},
		{skew.Kubelet, "--feature-gates=GracefulNodeShutdown=false,WindowsGracefulNodeShutdown=false", "1.35.12", gate},
		{skew.APIServer, "--enable-admission-plugins=PodSecurityPolicy --enable-admission-plugins=NodeRestriction", "1.25.0", flag},
		{skew.APIServer, "--disable-admission-plugins=PersistentVolumeLabel", "1.30.0", ""},
		{skew.APIServer, "--enable-admission-plugins=PodSecurity,VendorPlugin", "1.37.4", ""},
		{skew.APIServer, "--runtime-config=api/all=true,scheduling.k8s.io/v1alpha2=false", "1.37.4", flag},
		{skew.APIServer, "--runtime-config=scheduling.k8s.io/v1alpha2/workloads", "1.37.4", flag},
		{skew.APIServer, "--runtime-config=scheduling.k8s.io/v1alpha2", "1.36.8", ""},
		{skew.APIServer, "--emulated-version=wardle=1.2,kube=1.34", "1.37.4", ""},
		{skew.APIServer, "--emulated-version=kube=1.33 --emulated-version=wardle=1.2", "1.37.4", flag},
		{skew.APIServer, "--emulated-version=1.35 --feature-gates=AtomicFIFO=false", "1.36.8", gate},
		{skew.APIServer, "--emulated-version=1.35 --feature-gates=ImageVolumeWithDigest=true", "1.36.8", ""},
		{skew.APIServer, "--emulated-version=1.35 --feature-gates=ImageVolumeWithDigest=true,ImageVolume=false", "1.36.8", gate},
		{skew.APIServer, "--emulated-version=1.34 --feature-gates=ImageVolumeWithDigest=true", "1.36.8", gate},
		{skew.APIServer, "--min-compatibility-version=1.33", "1.37.4", flag},
		{skew.APIServer, "--feature-gates=NodeSwap=true", "1.40.0", "warning NewerThanTables"},
		{skew.APIServer, "--cloud-provider=external", "3.6.5", "critical BadInput target 3.6.5"},
	} {
		flags := skew.ParseFlags(strings.Fields(tc.args))
		findings := skew.Policy{}.CheckFlags(skew.Instance{Component: tc.component}, flags, mustParse(tc.to))
		actual := strings.TrimSuffix(summarizeFindings(findings), " "+string(tc.component))
		if diff := cmp.Diff(tc.expected, actual); diff != "" || strings.Contains(findings.String(), "hunter2") {
			t.Errorf("%s at %s: %v\n%s", tc.args, tc.to, findings, diff)
		}
	}
}

func TestParseFlags_AcceptsQuotesAndShellCommands(t *testing.T) {
	expected := skew.Flags{"a-b": "c=d", "e": ""}
	for _, args := range [][]string{
		{"kubelet", "--a-b=c=d", "--e"},
		{"-a_b", "c=d", "--e", "--"},
		{"\ufeff--a-b=c=d\r", " --e\r\n"},
		{`--a-b="c=d"`, `'--e'`},
		{"--e", `"--a-b"`, "'c=d'"},
		{"/bin/sh", "-c", "exec kube-proxy --e \\\n  --a-b='c=d' 1>>/var/log/kube-proxy.log 2>&1"},
		{"bash", "-ec", "kubelet --a-b \\\n c=d --e"},
	} {
		if diff := cmp.Diff(expected, skew.ParseFlags(args)); diff != "" {
			t.Errorf("%q:\n%s", args, diff)
		}
	}
}

func FuzzParseFlags(f *testing.F) {
	f.Add("etcd --a=b -c d --feature-gates=A=true,kube:B=0 --feature-gates C= -- -")
	f.Fuzz(func(t *testing.T, line string) {
		flags := skew.ParseFlags(append(strings.Split(line, " "), "--feature-gates=KMSv2=true"))
		findings := skew.Policy{}.CheckFlags(skew.Instance{Component: skew.APIServer}, flags, mustParse("1.34.3"))
		if !findings.Has(skew.ReasonGateRejected) {
			t.Errorf("the flag after %q was lost", line)
		}
	})
}
