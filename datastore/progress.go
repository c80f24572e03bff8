package datastore

import (
	"context"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	progressInterval = 2 * time.Second
	// rowsPerClockRead limits the cost of reading the clock.
	rowsPerClockRead = 64
)

// progressReporter emits progress events while rows are scanned.
type progressReporter struct {
	// verb is the past participle that starts each message, such as "verified".
	verb           string
	lastRevision   int64
	rowCount       int
	lastReportTime time.Time
}

func newProgressReporter(verb string, lastRevision int64) *progressReporter {
	return &progressReporter{verb: verb, lastRevision: lastRevision, lastReportTime: time.Now()}
}

// report is called for each row. It returns ctx.Err(), so that a scan stops when ctx is done.
func (p *progressReporter) report(ctx context.Context, revision int64) error {
	if p.rowCount++; p.rowCount%rowsPerClockRead == 0 && time.Since(p.lastReportTime) >= progressInterval {
		p.lastReportTime = time.Now()
		upgrade.Progress(ctx, "%s up to revision %d of %d", p.verb, revision, max(p.lastRevision, revision))
	}
	return ctx.Err()
}
