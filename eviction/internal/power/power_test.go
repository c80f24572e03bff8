package power_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/eviction/internal/power"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestProver_ConfirmsUnlessRecentlyProven(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var prover power.Prover
		for index, test := range []struct {
			machine string
			delay   time.Duration
			// readings holds those that Prove must consume: 0 is off, 1 is on and ! is an error.
			readings string
			isProven bool
		}{
			{"a", 0, "01", false}, {"a", 0, "0!", false}, {"a", 0, "00", true}, {"a", 5 * time.Second, "0", true},
			{"b", 0, "00", true}, {"a", 0, "1", false}, {"a", 0, "00", true}, {"a", 0, "!", false}, {"a", 0, "00", true},
			{"a", time.Minute, "00", true},
		} {
			time.Sleep(test.delay)
			remaining, start := test.readings, time.Now()
			proof, err := prover.Prove(t.Context(), eviction.Machine{Name: test.machine}, 0, func(context.Context) (bool, string, error) {
				reading := remaining[0]
				if remaining = remaining[1:]; reading == '!' {
					return true, "", errors.New("unreachable")
				}
				return reading == '0', "", nil
			})
			isErrorExpected := test.readings[len(test.readings)-1] == '!'
			if proof.Off != test.isProven || proof.StaysOff != test.isProven || remaining != "" || (err != nil) != isErrorExpected {
				t.Errorf("case %d: got %+v and %v, with the readings %q left", index, proof, err, remaining)
			}
			testutil.ExpectEqual(t, "simulated time", time.Duration(len(test.readings)-1)*3*time.Second, time.Since(start))
		}
	})
}

func TestProver_RejectsTimeoutWithinConfirmDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		readOn := func(context.Context) (bool, string, error) { return false, "", nil }
		for confirmDelay, expected := range map[time.Duration]error{0: nil, 9 * time.Second: nil, 10 * time.Second: eviction.ReasonFencerFailed} {
			if _, err := new(power.Prover).Prove(ctx, eviction.Machine{}, confirmDelay, readOn); !errors.Is(err, expected) {
				t.Errorf("Prove with the delay %v = %v, expected %v", confirmDelay, err, expected)
			}
		}
	})
}
