package kubeadm

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

var weekdayNames = []string{"sun", "mon", "tue", "wed", "thu", "fri", "sat"}

// Window is a weekly maintenance window. The zero Window is always open.
// A node that was started in the window is finished, and a rollback runs, even after the window has closed.
type Window struct {
	text string
	// opensOn is indexed by [time.Weekday].
	opensOn [7]bool
	// start and end are minutes after midnight. If end is less than start, the window closes on the next day.
	start, end int
	location   *time.Location
}

// ParseWindow parses "[DAYS] HH:MM-HH:MM [ZONE]", such as "Mon-Thu,Sat 22:00-04:00 Europe/Berlin". DAYS are those on
// which the window opens, by default all. The default ZONE is UTC. A blank text yields the zero Window.
func ParseWindow(text string) (Window, error) {
	fields := strings.Fields(text)
	if len(fields) == 0 {
		return Window{}, nil
	}
	w := Window{text: strings.Join(fields, " "), location: time.UTC}
	if strings.Contains(fields[0], ":") {
		fields = slices.Insert(fields, 0, "sun-sat")
	}
	if len(fields) < 2 || len(fields) > 3 || !w.parseDays(fields[0]) || !w.parseTimes(fields[1]) {
		return Window{}, upgrade.BadInput(`the maintenance window must be "[DAYS] HH:MM-HH:MM [ZONE]" with two different times, `+
			`such as "Sat,Sun 02:00-06:00 Europe/Berlin", got %q`, text)
	}
	if len(fields) == 2 {
		w.text += " UTC"
		return w, nil
	}
	var err error
	if w.location, err = time.LoadLocation(fields[2]); err != nil {
		return Window{}, upgrade.BadInput("the maintenance window %q has an invalid time zone: %w", text, err)
	}
	return w, nil
}

func (w *Window) parseDays(text string) bool {
	for item := range strings.SplitSeq(strings.ToLower(text), ",") {
		firstName, lastName, isRange := strings.Cut(item, "-")
		if !isRange {
			lastName = firstName
		}
		first, last := slices.Index(weekdayNames, firstName), slices.Index(weekdayNames, lastName)
		if first < 0 || last < 0 {
			return false
		}
		for offset := range (last-first+7)%7 + 1 {
			w.opensOn[(first+offset)%7] = true
		}
	}
	return true
}

func (w *Window) parseTimes(text string) bool {
	startText, endText, _ := strings.Cut(text, "-")
	start, startErr := time.Parse("15:04", startText)
	end, endErr := time.Parse("15:04", endText)
	w.start, w.end = getMinuteOfDay(start), getMinuteOfDay(end)
	if endText == "24:00" {
		w.end, endErr = 24*60, nil
	}
	return startErr == nil && endErr == nil && w.start != w.end
}

func getMinuteOfDay(t time.Time) int { return t.Hour()*60 + t.Minute() }

// Contains reports whether the window is open at t, by the wall clock of its time zone.
func (w Window) Contains(t time.Time) bool {
	if w.location == nil {
		return true
	}
	t = t.In(w.location)
	minute, opensToday, openedYesterday := getMinuteOfDay(t), w.opensOn[t.Weekday()], w.opensOn[(t.Weekday()+6)%7]
	if w.start < w.end {
		return opensToday && w.start <= minute && minute < w.end
	}
	return opensToday && minute >= w.start || openedYesterday && minute < w.end
}

// newSteps returns a step that waits for the window without a timeout, or none for the zero Window.
func (w Window) newSteps(name string) []upgrade.Step {
	if w.location == nil {
		return nil
	}
	return []upgrade.Step{w.newStep(name)}
}

func (w Window) newStep(name string) upgrade.Step {
	return steputil.NewStep(steputil.StepSpec{
		Name: name, Timeout: upgrade.NoTimeout,
		Next: func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
			if w.Contains(s.Now) {
				return upgrade.Done(""), nil
			}
			return upgrade.Wait(ReasonWindowClosed, "the maintenance window %s is closed", w.text), nil
		},
	})
}
