package pki_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestClockSkew_ExcludesDurationOfReading(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var clocks pki.ClockSkew
		now := time.Now()
		testutil.ExpectEqual(t, "one clock that is an hour ahead", 0, clocks.Add(now.Add(time.Hour), now))
		testutil.ExpectEqual(t, "with a reading that took a minute", 59*time.Minute, clocks.Add(now, now.Add(-time.Minute)))
	})
}
