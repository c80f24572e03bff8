package eviction

import (
	"strings"
	"sync"
	"time"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/upgrade"
)

// failoverPipelineName is the [upgrade.Event.Pipeline] of the events of a [Failover].
const failoverPipelineName = "failover"

// eventDeduplicator holds the events of the previous and the current reconciliation.
type eventDeduplicator struct {
	// mu also serializes the calls of Failover.OnEvent.
	mu                sync.Mutex
	previous, current map[upgrade.Event]bool
}

// rotate ends a reconciliation.
func (d *eventDeduplicator) rotate() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.previous, d.current = d.current, nil
}

// emitEvent completes event and calls OnEvent, unless this or the previous reconciliation had the same event.
// It always reports an action.
func (f *Failover) emitEvent(event upgrade.Event) {
	if f.OnEvent == nil {
		return
	}
	d := &f.events
	d.mu.Lock()
	defer d.mu.Unlock()
	event.Pipeline, event.Phase, event.DisplayName = failoverPipelineName, upgrade.PhaseRunning, event.Step
	event.Message = redact.String(event.Message)
	key := event
	key.Duration = 0
	isDuplicate := d.previous[key] || d.current[key]
	if d.current == nil {
		d.current = map[upgrade.Event]bool{}
	}
	d.current[key] = true
	if !isDuplicate || event.Kind == upgrade.EventActing {
		event.Time = time.Now()
		f.OnEvent(event)
	}
}

// emitWait reports why subject waits. A subject of the form "node NAME" sets [upgrade.Event.Node].
func (f *Failover) emitWait(subject string, reason upgrade.Reason, message string) {
	event := upgrade.Event{Kind: upgrade.EventWaiting, Step: subject, Reason: reason, Message: message}
	if name, isNode := strings.CutPrefix(subject, "node "); isNode {
		event.Node = name
	}
	f.emitEvent(event)
}

func (f *Failover) emitError(subject string, err error) {
	f.emitWait(subject, upgrade.AsError(err).Reason, err.Error())
}
