package etcdutil_test

import (
	"testing"

	"github.com/quorate-go/quorate/internal/testing/etcdsoak"
	"github.com/quorate-go/quorate/internal/testing/soak"
)

func TestSoakTakeover(t *testing.T) {
	t.Parallel()
	soak.Run(t, soak.Campaign{
		Name: "takeover", Schedules: 150, DefaultSchedules: 2, Parallel: etcdsoak.MaxClusters,
		RunSchedule: etcdsoak.RunTakeover,
	})
}
