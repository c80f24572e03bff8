package pki

import "time"

// ClockSkew computes a lower bound of the difference between machines' clocks. The zero value has no readings.
type ClockSkew struct {
	hasOffsets bool
	// The offsets of the machines' clocks from the caller's are at least as far apart as these two.
	highestOffset, lowestOffset time.Duration
}

// Add records a result of [ReadClock] from a call that began at started, and returns the skew of all readings so far.
// Above [BackdateDuration], a new certificate is not valid on every machine.
func (c *ClockSkew) Add(reading, started time.Time) time.Duration {
	minOffset, maxOffset := time.Until(reading), reading.Sub(started)
	if !c.hasOffsets {
		c.hasOffsets, c.highestOffset, c.lowestOffset = true, minOffset, maxOffset
	}
	c.highestOffset, c.lowestOffset = max(c.highestOffset, minOffset), min(c.lowestOffset, maxOffset)
	return c.highestOffset - c.lowestOffset
}
