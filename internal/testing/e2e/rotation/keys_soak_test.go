package rotation_test

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/rotate"
)

func TestSoakKeys(t *testing.T) {
	soak.Run(t, soak.Campaign{Name: "keys", Schedules: 6, Setup: setUpKeyRotation})
}

// setUpKeyRotation injects faults into one phase of the rotation of both keys, and then finishes the rotation.
func setUpKeyRotation(t *testing.T, r *rand.Rand) soak.Fixture {
	c := keyCluster{lab.Start(t, lab.Options{ClusterConfiguration: fastKeysConfig})}
	oldToken := c.createToken(t)
	c.createSecrets(t, 50)
	c.startPodWithToken(t)
	phase := []rotate.Phase{rotate.Start, rotate.Complete, rotate.Revert}[r.IntN(3)]
	if phase != rotate.Start {
		testutil.NoError(t, c.runPhase(t, bothKeys, rotate.Start))
	}
	return soak.Fixture{
		Steps:   func() []upgrade.Step { return c.newSteps(bothKeys, phase) },
		Actions: map[rotate.Phase]int{rotate.Start: 40, rotate.Complete: 20, rotate.Revert: 45}[phase],
		Secrets: c.listKeyMaterial(t), Timeout: 10 * time.Minute,
		CheckResult: func(t *testing.T, err error) {
			if err != nil && !errors.Is(err, upgrade.ReasonAborted) {
				t.Errorf("the run did not survive its faults: %v", err)
			}
			if err != nil && (phase == rotate.Start || c.hasFile(t, "/etc/kubernetes/rotation/encryption-key.json")) {
				testutil.NoError(t, c.runPhase(t, bothKeys, phase))
			}
			c.waitForAPI(t)
			c.expectToken(t, "the old token", oldToken, phase != rotate.Complete)
			c.expectToken(t, "the pod's token", c.readPodToken(t), true)
			c.expectSecrets(t, 50)
			isEncrypted := strings.HasPrefix(c.readStoredPrefix(t, "secrets/"), "k8s:enc:")
			testutil.ExpectEqual(t, "whether the Secrets are encrypted", phase != rotate.Revert, isEncrypted)
		},
	}
}
