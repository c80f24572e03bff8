package telemetry

import (
	"time"

	"go.opentelemetry.io/otel/metric"
)

// Backup is the state of a continuous backup. Its fields, apart from Name, are those of a backup.Status.
type Backup struct {
	// Name distinguishes the backups of one process.
	Name     string
	Age, Lag time.Duration
	// BaseTime is zero until the first base is stored. Until then, no age is reported.
	BaseTime time.Time
	Err      error
}

type backupReport struct {
	Backup
	reportTime time.Time
}

// RecordBackup records the state of a backup. Call it from backup.Writer.OnStatus.
// The lag and the ages keep growing between two calls, so a writer that hangs or has stopped is visible.
func (r *Recorder) RecordBackup(backup Backup) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.backups[backup.Name] = backupReport{backup, time.Now()}
}

func (b backupReport) observe(observer metric.Observer, gauges instruments, now time.Time) {
	name, sinceReport := metric.WithAttributes(omitEmpty(backupKey.String(b.Name))...), now.Sub(b.reportTime)
	observer.ObserveFloat64(gauges.backupLag, (b.Lag + sinceReport).Seconds(), name)
	observer.ObserveFloat64(gauges.backupFailing, convertBool(b.Err != nil), name)
	if !b.BaseTime.IsZero() {
		observer.ObserveFloat64(gauges.backupAge, (b.Age + sinceReport).Seconds(), name)
		observer.ObserveFloat64(gauges.backupBaseAge, max(now.Sub(b.BaseTime), 0).Seconds(), name)
	}
}
