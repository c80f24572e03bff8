package skew

import (
	"fmt"
	"slices"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// EndOfLife is the day, in UTC, after which upstream publishes no patch of a Kubernetes minor.
type EndOfLife struct {
	Version Version
	Date    time.Time
	Source  string
}

func listEndOfLifeDates() []EndOfLife {
	row := func(minor, year int, month time.Month, day int) EndOfLife {
		date := time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
		return EndOfLife{newKubernetesSeries(minor), date, "kubernetes/website: data/releases"}
	}
	return []EndOfLife{
		row(19, 2021, time.October, 28),
		row(20, 2022, time.February, 28),
		row(21, 2022, time.June, 28),
		row(22, 2022, time.December, 8),
		row(23, 2023, time.February, 28),
		row(24, 2023, time.July, 28),
		row(25, 2023, time.October, 28),
		row(26, 2024, time.February, 28),
		row(27, 2024, time.July, 16),
		row(28, 2024, time.October, 22),
		row(29, 2025, time.February, 28),
		row(30, 2025, time.July, 15),
		row(31, 2025, time.November, 11),
		row(32, 2026, time.February, 28),
		row(33, 2026, time.June, 28),
		row(34, 2026, time.October, 27),
		row(35, 2027, time.February, 28),
		row(36, 2027, time.June, 28),
		row(37, 2027, time.October, 28),
	}
}

// CheckEndOfLife returns a warning if the upstream support of v's minor ended before
// the day of now. A row of [Policy.Extra] replaces the built-in one, as for a vendor's extended support.
func (p Policy) CheckEndOfLife(v Version, now time.Time) upgrade.Findings {
	rows := slices.Concat(p.Extra.EndOfLife, listEndOfLifeDates())
	index := slices.IndexFunc(rows, func(row EndOfLife) bool { return row.Version.Series() == v.Series() })
	if index < 0 || now.Before(rows[index].Date.AddDate(0, 0, 1)) {
		return nil
	}
	return upgrade.Findings{{
		Severity: upgrade.Warning, Reason: ReasonEndOfLife, Subject: "Kubernetes " + v.Series().String(),
		Message: fmt.Sprintf("this minor reached its end of life on %s, and receives no patches", rows[index].Date.Format(time.DateOnly)),
		Hint:    "upgrade to a supported minor",
	}}
}
