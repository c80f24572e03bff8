//go:build matrix

package skewtables_test

import (
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/e2e/skewtables"
)

// releases are those before lab.Old, which the default suite does not cover.
var releases = lab.Releases[:len(lab.Releases)-2]

func TestTables_MatchBinaries(t *testing.T) { skewtables.Run(t, releases, skewtables.VerifySnapshot) }

func TestCheckFlags_AgreesOnGates(t *testing.T) { skewtables.Run(t, releases, skewtables.CompareGates) }

func TestCheckFlags_AgreesOnRemovals(t *testing.T) {
	skewtables.Run(t, releases, skewtables.CompareRemovals)
}
