package skewtables_test

import (
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/e2e/skewtables"
)

var releases = []string{lab.Old, lab.New}

func TestTables_MatchBinaries(t *testing.T) { skewtables.Run(t, releases, skewtables.VerifySnapshot) }

func TestCheckFlags_AgreesOnGates(t *testing.T) { skewtables.Run(t, releases, skewtables.CompareGates) }

func TestCheckFlags_AgreesOnRemovals(t *testing.T) {
	skewtables.Run(t, releases, skewtables.CompareRemovals)
}
