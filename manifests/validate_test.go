package manifests_test

import (
	"strings"
	"testing"

	"github.com/quorate-go/quorate/manifests"
)

func TestParse_RejectsVolumesThatReferToAPIObjects(t *testing.T) {
	const secretRef = ", secretRef: {name: s}"
	for _, source := range []string{
		"glusterfs: {endpoints: e, path: p}",
		"azureFile: {secretName: s, shareName: s}",
		"projected: {sources: [{clusterTrustBundle: {name: b, path: p}}]}",
		"cephfs: {monitors: [m]" + secretRef + "}",
		"cinder: {volumeID: v" + secretRef + "}",
		"flexVolume: {driver: d" + secretRef + "}",
		"iscsi: {targetPortal: t, iqn: 'iqn.2001-04.com.example:disk', lun: 0" + secretRef + "}",
		"rbd: {monitors: [m], image: i" + secretRef + "}",
		"scaleIO: {gateway: g, system: s, volumeName: v" + secretRef + "}",
		"storageos: {volumeName: v" + secretRef + "}",
	} {
		text := readSchedulerManifest(t, "  volumes:\n", "  volumes:\n  - {name: extra, "+source+"}\n")
		_, err := manifests.Parse([]byte(text))
		assertInvalid(t, err, manifests.ReasonManifestInvalid, "API objects")
		if strings.Contains(text, secretRef) {
			mustParse(t, strings.Replace(text, secretRef, "", 1))
		}
	}
}
