package main

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/backup"
)

func TestHealthChecker_FailsWithoutRecentStatus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var health healthChecker
		testutil.ExpectEqual(t, "at the start", "no revision is durable yet", fmt.Sprint(health.checkHealth(t.Context())))
		health.recordStatus(backup.Status{Revision: 1, Lag: time.Second, Age: time.Hour})
		testutil.NoError(t, health.checkHealth(t.Context()))
		time.Sleep(time.Minute)
		testutil.ExpectEqual(t, "a minute later", "the lag is 1m1s, and --max-lag is 1m0s", fmt.Sprint(health.checkHealth(t.Context())))
	})
}
