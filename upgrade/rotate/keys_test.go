package rotate

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/keyutil"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
)

func TestResolveHostPath(t *testing.T) {
	var pod corev1.Pod
	testutil.NoError(t, yaml.Unmarshal([]byte(`spec:
  containers:
  - name: kube-apiserver
    volumeMounts:
    - {name: file, mountPath: /keys/one.yaml}
    - {name: directory, mountPath: /keys/}
    - {name: memory, mountPath: /keys/memory}
    - {name: directory, mountPath: /nested, subPath: sub}
  volumes:
  - {name: directory, hostPath: {path: /etc/keys}}
  - {name: file, hostPath: {path: /srv/file.yaml}}
  - {name: memory, emptyDir: {}}
`), &pod))
	for containerPath, expected := range map[string]string{
		"/keys/a.yaml": "/etc/keys/a.yaml", "/keys/one.yaml": "/srv/file.yaml", "/nested/a": "/etc/keys/sub/a",
		"/keys/memory/a": "", "/keys2/a": "", "": "",
	} {
		testutil.ExpectEqual(t, containerPath, expected, resolveHostPath(&pod, skew.APIServer, containerPath))
	}
}

func TestSigningKey_EditsKeepOtherKeys(t *testing.T) {
	old := testutil.Must(parseSigningKey(testutil.Must(keyutil.MakeEllipticPrivateKeyPEM())))
	successor := testutil.Must(parseSigningKey(testutil.Must(old.generateSuccessor())))
	other := testutil.Must(parseSigningKey(testutil.Must(old.generateSuccessor())))
	original := other.addTo(old.addTo(nil))[1:]
	both := successor.addTo(original)
	testutil.ExpectEqual(t, "adding twice", string(both), string(successor.addTo(both)))
	testutil.ExpectEqual(t, "the reverted file", string(original), string(successor.removeFrom(both)))
	completed := old.removeFrom(both)
	testutil.ExpectEqual(t, "old, new and other key are listed", []bool{false, true, true},
		[]bool{old.isListedIn(completed), successor.isListedIn(completed), other.isListedIn(completed)})
}

func TestEncryptionPlan_Stages(t *testing.T) {
	const config = "\ufeffapiVersion: apiserver.config.k8s.io/v1\r\nkind: EncryptionConfiguration\r\n" + `resources:
- {resources: [configmaps], providers: [{kms: {apiVersion: v2, name: vault, endpoint: "unix:///kms", timeout: 3s}}]}
- {resources: [secrets], providers: [{aesgcm: {keys: [{name: a, secret: QQ==}, {name: b, secret: Qg==}]}}, {identity: {}}]}
`
	plan := newEncryptionPlan(map[string]string{oldConfigField: config, keyNameField: "new", keySecretField: "Tg=="})
	for stage, expected := range []string{"a b", "a new b", "new a b", "new b"} {
		text := testutil.Must(plan.formatConfig(encryptionStage(stage)))
		rules := testutil.Must(parseEncryptionConfig(text)).Resources
		_, keys := rules[1].getWriteKeys()
		var names []string
		for _, key := range keys {
			names = append(names, key.(map[string]any)["name"].(string))
		}
		testutil.ExpectEqual(t, "the keys", expected, strings.Join(names, " "))
		testutil.ExpectEqual(t, "the other rule", plan.buildConfig(stageOldOnly).Resources[0], rules[0])
		if found, isKnown := plan.findStage(text); !isKnown || int(found) != stage {
			t.Errorf("findStage = %d, %t; expected %d", found, isKnown, stage)
		}
	}
	testutil.ExpectEqual(t, "the retired prefixes", []string{"k8s:enc:aesgcm:v1:a:"}, plan.listWritePrefixes(stageOldOnly))
	if _, isKnown := plan.findStage([]byte(strings.Replace(config, "Qg==", "Qw==", 1))); isKnown {
		t.Error("findStage accepts a file with another key")
	}
	if _, err := parseEncryptionConfig([]byte("kind: [s3cret")); err == nil || strings.Contains(err.Error(), "s3cret") {
		t.Errorf("got %v, expected an error that does not quote the file", err)
	}
}

func TestSetRecordedFlag(t *testing.T) {
	for _, original := range []string{
		"apiServer: {}\napiVersion: kubeadm.k8s.io/v1beta4\n",
		"apiServer:\n  extraArgs:\n  - name: v\n    value: \"2\"\napiVersion: kubeadm.k8s.io/v1beta4\n",
		"apiServer:\n  extraArgs:\n    v: \"2\"\napiVersion: kubeadm.k8s.io/v1beta3\n",
	} {
		var cluster map[string]any
		testutil.NoError(t, yaml.Unmarshal([]byte(original), &cluster))
		testutil.ExpectEqual(t, "the value before", "", setRecordedFlag(cluster, "/file"))
		testutil.ExpectEqual(t, "the value after", "/file", setRecordedFlag(cluster, ""))
		testutil.ExpectEqual(t, "the reverted configuration", original, string(testutil.Must(yaml.Marshal(cluster))))
	}
}
