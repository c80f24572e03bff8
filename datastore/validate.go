package datastore

import (
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

func validateNonNegative[T time.Duration | int64](field string, value T) error {
	if value < 0 {
		return upgrade.BadInput("%s must not be negative, got %v", field, value)
	}
	return nil
}

func validatePath(field, path string) error {
	if path == "" {
		return upgrade.BadInput("%s must name the backup file, got an empty string", field)
	}
	return nil
}

func (s *Store) validate(field string) error {
	if !s.isInitialized() {
		return upgrade.BadInput("%s must be a result of Open or FromDB, got a nil or zero Store", field)
	}
	return nil
}

func validateNotNil(field string, value any) error {
	if value == nil {
		return upgrade.BadInput("%s must not be nil", field)
	}
	return nil
}

func validateRevision(name string, revision int64) error {
	if revision < 0 || revision > maxRevision {
		return upgrade.BadInput("%s must be in [0, %d], got %d", name, maxRevision, revision)
	}
	return nil
}
