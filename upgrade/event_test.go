package upgrade_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

type nodeStep struct {
	upgrade.Step
	node string
}

func (n nodeStep) NodeName() string { return n.node }

func TestEvent_NamesRunNodeAndDuration(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sleep := func(context.Context) error { time.Sleep(2 * time.Second); return nil }
		selectsNode := basicStep{"b", func(context.Context, upgrade.State) (upgrade.Decision, error) {
			return upgrade.Decision{Verdict: upgrade.VerdictDone, Node: "w2"}, nil
		}}
		var events, telemetry []string
		runIDs := map[string]bool{}
		appendTo := func(lines *[]string) func(upgrade.Event) {
			return func(e upgrade.Event) {
				*lines = append(*lines, fmt.Sprintf("%s/%s %s on %q %v", e.Pipeline, e.Step, e.Kind, e.Node, e.Duration.Round(time.Second)))
				runIDs[e.RunID] = true
			}
		}
		p := upgrade.Pipeline{
			Name: "p", Journal: new(upgrade.MemoryJournal), OnEvent: appendTo(&events), OnTelemetry: appendTo(&telemetry),
			Steps: []upgrade.Step{
				upgrade.WithTimeout(nodeStep{upgrade.Func("a", sleep), "w1"}, time.Minute), selectsNode,
				upgrade.Together{Title: "c", Lanes: [][]upgrade.Step{
					{nodeStep{upgrade.Func("c3", sleep), "w3"}}, {nodeStep{upgrade.Func("c4", sleep), "w4"}},
				}},
			},
		}
		testutil.NoError(t, p.Run(t.Context()))
		testutil.ExpectEqual(t, "OnEvent", []string{
			`p/a acting on "w1" 0s`, `p/a done on "w1" 2s`, `p/b done on "w2" 0s`,
			`p/c acting on "w3" 0s`, `p/c acting on "w4" 2s`, `p/c done on "" 4s`,
		}, events)
		testutil.ExpectEqual(t, "OnTelemetry", []string{
			`p/a acting on "w1" 0s`, `p/a acted on "w1" 2s`, `p/a done on "w1" 2s`, `p/b done on "w2" 0s`,
			`p/c acting on "w3" 0s`, `p/c acted on "w3" 2s`, `p/c acting on "w4" 2s`, `p/c acted on "w4" 2s`, `p/c done on "" 4s`,
			`p/c done on "" 0s`, `p/ ended on "" 6s`,
		}, telemetry)
		testutil.ExpectEqual(t, "run IDs", map[string]bool{testutil.Must(upgrade.Inspect(t.Context(), p.Journal)).RunID: true}, runIDs)
	})
}

func TestLog_IncludesRunNodeAndDuration(t *testing.T) {
	var output strings.Builder
	upgrade.Log(slog.New(slog.NewTextHandler(&output, nil)))(upgrade.Event{Pipeline: "p", RunID: "R", Node: "w1", Duration: time.Second})
	if expected := "pipeline=p runID=R node=w1 duration=1s"; !strings.Contains(output.String(), expected) {
		t.Errorf("logged %q, expected it to contain %q", output.String(), expected)
	}
}
