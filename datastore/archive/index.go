package archive

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"strconv"
	"strings"
)

// logDepth is the number of subdirectory levels in logDirectory.
const logDepth = 2

// index is the content of indexDirectory.
type index struct {
	// bases and fences are the sequence numbers of those markers, in ascending order.
	bases, fences []uint64
	// floors are in ascending order. The last one is in effect.
	floors []floor
}

// floor is the boundary below which Prune deletes, and which readers therefore ignore.
type floor struct{ base, entry uint64 }

func (i index) floor() floor {
	if len(i.floors) == 0 {
		return floor{base: 1, entry: 1}
	}
	return i.floors[len(i.floors)-1]
}

func readIndex(ctx context.Context, store Store) (index, error) {
	names, err := store.List(ctx, indexDirectory)
	slices.Sort(names)
	var result index
	for _, name := range names {
		first, rest, _ := strings.Cut(name, ".")
		second, _, _ := strings.Cut(rest, ".")
		sequence, firstEntry := parseSequence(first), parseSequence(second)
		switch indexDirectory + "/" + name {
		case formatMarkerName(markerBase, sequence):
			result.bases = append(result.bases, sequence)
		case formatMarkerName(markerFence, sequence):
			result.fences = append(result.fences, sequence)
		case formatMarkerName(markerFloor, sequence, firstEntry):
			result.floors = append(result.floors, floor{base: sequence, entry: firstEntry})
		}
	}
	return result, err
}

// parseSequence returns 0, which no entry has, if text is not a number.
func parseSequence(text string) uint64 {
	sequence, err := strconv.ParseUint(text, 10, 48)
	if err != nil {
		return 0
	}
	return sequence
}

func createMarker(ctx context.Context, store Store, suffix string, sequences ...uint64) error {
	err := store.Create(ctx, formatMarkerName(suffix, sequences...), strings.NewReader(""))
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}

// walkLog calls visit with the sequence numbers in each directory of entries, all in the order that sortNames gives,
// until visit returns false. It ignores objects with other names.
func walkLog(ctx context.Context, store Store, sortNames func([]string), visit func([]uint64) bool) error {
	var walk func(directory string, depth int) (bool, error)
	walk = func(directory string, depth int) (bool, error) {
		names, err := store.List(ctx, directory)
		if err != nil {
			return false, err
		}
		sortNames(names)
		var sequences []uint64
		for _, name := range names {
			path := directory + "/" + name
			if sequence := parseSequence(name); sequence > 0 && path == formatEntryName(sequence) {
				sequences = append(sequences, sequence)
			} else if depth < logDepth && strings.Trim(name, "0123456789") == "" {
				if proceed, err := walk(path, depth+1); !proceed {
					return false, err
				}
			}
		}
		return len(sequences) == 0 || visit(sequences), nil
	}
	_, err := walk(logDirectory, 0)
	return err
}

func sortDescending(names []string) {
	slices.Sort(names)
	slices.Reverse(names)
}

// findTail returns the sequence number of the last entry, or 0 if there is none. It usually lists three directories.
func findTail(ctx context.Context, store Store) (tail uint64, err error) {
	err = walkLog(ctx, store, sortDescending, func(sequences []uint64) bool {
		tail = sequences[0]
		return false
	})
	return tail, err
}

// findLastValid returns the last entry before limit whose header is valid, or nil.
func findLastValid(ctx context.Context, store Store, limit uint64) (last *entry, err error) {
	if limit <= 1 {
		return nil, nil
	}
	if last, err = readHeader(ctx, store, limit-1); !isDefect(err) {
		return last, err
	}
	err = nil
	walkErr := walkLog(ctx, store, sortDescending, func(sequences []uint64) bool {
		for _, sequence := range sequences {
			if sequence >= limit {
				continue
			}
			if last, err = readHeader(ctx, store, sequence); !isDefect(err) {
				return false
			}
			err = nil
		}
		return true
	})
	return last, errors.Join(walkErr, err)
}
