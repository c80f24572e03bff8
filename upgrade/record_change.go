package upgrade

import (
	"maps"
	"slices"
)

// stepChange is one change of a step, in the form in which an update stores it. The runner and the replay of a journal
// both call record.applyChange, so they cannot arrive at different records.
type stepChange struct {
	Index int `json:"index"`
	// Undone, if set, is the step's entry in [Left.Undone]. The fields below are then unused.
	Undone string `json:"undone,omitempty"`
	// Reset means that the step's earlier attempts are discarded.
	Reset    bool            `json:"reset,omitempty"`
	Attempts []attemptChange `json:"attempts,omitempty"`
	stepMarks
}

type attemptChange struct {
	Attempt
	// MergeMemo means that Memo holds only the entries that differ from those of the stored attempt.
	MergeMemo bool `json:"mergeMemo,omitempty"`
}

// commitChange applies change, and queues it for the next save.
func (r *record) commitChange(change stepChange) {
	r.applyChange(change)
	r.pendingChanges = append(r.pendingChanges, change)
}

// putAttempts stores attempts and marks in the step at index.
func (r *record) putAttempts(index int, marks stepMarks, attempts ...Attempt) {
	change := stepChange{Index: index, stepMarks: marks}
	for _, attempt := range attempts {
		previous := r.Steps[index].getAttempt(attempt.ID)
		change.Attempts = append(change.Attempts, diffMemo(previous.Memo, attempt))
	}
	r.commitChange(change)
}

// restoreStep resets the attempts and marks of the step at index to those of previous.
func (r *record) restoreStep(index int, previous stepRecord) {
	change := stepChange{Index: index, Reset: true, stepMarks: previous.stepMarks}
	for _, attempt := range previous.Attempts {
		change.Attempts = append(change.Attempts, attemptChange{Attempt: attempt})
	}
	r.commitChange(change)
}

// diffMemo omits the entries of attempt.Memo that equal those of previousMemo. A merge cannot delete a key, so it keeps
// the whole memo if that lacks a key of previousMemo.
func diffMemo(previousMemo map[string]string, attempt Attempt) attemptChange {
	difference := maps.Clone(attempt.Memo)
	for key, previousValue := range previousMemo {
		value, found := difference[key]
		if !found {
			return attemptChange{Attempt: attempt}
		}
		if value == previousValue {
			delete(difference, key)
		}
	}
	attempt.Memo = difference
	return attemptChange{Attempt: attempt, MergeMemo: len(previousMemo) > 0}
}

func (r *record) applyChange(change stepChange) {
	if change.Undone == "" {
		r.Steps[change.Index].applyChange(change)
		return
	}
	r.Left.Undone = append(r.Left.Undone, change.Undone)
	for index, name := range slices.Backward(r.Left.Kept) { // A rollback runs in reverse, so the match is near the end.
		if name == r.Steps[change.Index].Name {
			r.Left.Kept = slices.Delete(r.Left.Kept, index, index+1)
			break
		}
	}
}

// applyChange updates an attempt in place if its Count is unchanged, which is the case for an outcome. A new attempt at
// an action is appended, and the older one is removed from a copy of Attempts. It therefore never modifies an element
// that is visible to a State built before the attempt began.
func (s *stepRecord) applyChange(change stepChange) {
	s.stepMarks = change.stepMarks
	if change.Reset {
		s.Attempts, s.attemptIndexes = nil, nil
	}
	var added []Attempt
	supersededIDs := map[string]bool{}
	for _, changed := range change.Attempts {
		index, found := s.findAttempt(changed.ID)
		if found && changed.MergeMemo {
			merged := make(map[string]string)
			maps.Copy(merged, s.Attempts[index].Memo)
			maps.Copy(merged, changed.Memo)
			changed.Memo = merged
		}
		if found && s.Attempts[index].Count == changed.Count {
			s.Attempts[index] = changed.Attempt
			continue
		}
		if found {
			supersededIDs[changed.ID] = true
		}
		added = append(added, changed.Attempt)
	}
	if len(supersededIDs) > 0 {
		s.Attempts = slices.DeleteFunc(slices.Clone(s.Attempts), func(a Attempt) bool { return supersededIDs[a.ID] })
		s.attemptIndexes = nil
	}
	for _, attempt := range added {
		if s.attemptIndexes != nil {
			s.attemptIndexes[attempt.ID] = len(s.Attempts)
		}
		s.Attempts = append(s.Attempts, attempt)
	}
}

// findAttempt returns the index in Attempts of the action with the given ID.
func (s *stepRecord) findAttempt(id string) (index int, found bool) {
	if s.attemptIndexes == nil {
		s.attemptIndexes = make(map[string]int, len(s.Attempts))
		for index, attempt := range s.Attempts {
			s.attemptIndexes[attempt.ID] = index
		}
	}
	index, found = s.attemptIndexes[id]
	return index, found
}

// getAttempt returns the latest attempt at the action with the given ID, or the zero Attempt if there is none.
func (s *stepRecord) getAttempt(id string) Attempt {
	if index, found := s.findAttempt(id); found {
		return s.Attempts[index]
	}
	return Attempt{}
}
