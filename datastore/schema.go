package datastore

import (
	"slices"
	"strings"
)

const (
	kineColumns     = "id, name, created, deleted, create_revision, prev_revision, lease, value, old_value"
	kineColumnCount = 9
)

// Keys with a special meaning in the kine table.
const (
	// compactKey holds the compact revision in prev_revision. Kine creates it on its first start.
	compactKey = "compact_rev_key"
	// healthKey is the other key that kine creates on its first start.
	healthKey = "/registry/health"
	// compactRequestKey is the name under which kine stores the apiserver's own compact_rev_key.
	compactRequestKey = "compact_rev_key_apiserver"
	// fillKeyPrefix, followed by the id, is the name of a row that fills an unused id.
	fillKeyPrefix = "gap-"
)

// index describes an index that kine creates, or one found in the database's catalog.
type index struct {
	name string
	// columns is comma-separated, without spaces.
	columns  string
	isUnique bool
	// predicate is the WHERE clause of a partial index.
	predicate string
	// isOptional marks an index that only recent kine releases use. They create it on start.
	isOptional bool
}

// listKineIndexes returns the indexes of every engine, followed by engineSpecific.
func listKineIndexes(engineSpecific ...index) []index {
	return slices.Concat([]index{
		{name: "kine_name_index", columns: "name"},
		{name: "kine_name_id_index", columns: "name,id"},
		{name: "kine_id_deleted_index", columns: "id,deleted"},
		{name: "kine_prev_revision_index", columns: "prev_revision"},
		// Of two concurrent updates of one key, this index makes one fail.
		{name: "kine_name_prev_revision_uindex", columns: "name,prev_revision", isUnique: true},
	}, engineSpecific)
}

// isSatisfiedBy reports whether other is equivalent to i, regardless of its name.
func (i index) isSatisfiedBy(other index) bool {
	return other.columns == strings.ReplaceAll(i.columns, " DESC", "") && (other.isUnique || !i.isUnique)
}

func (i index) startsWithName() bool { return strings.HasPrefix(i.columns+",", "name,") }

func (i index) sqlKeyword() string {
	if i.isUnique {
		return "UNIQUE INDEX"
	}
	return "INDEX"
}

func (i index) buildCreateStatement() string {
	statement := "CREATE " + i.sqlKeyword() + " " + i.name + " ON kine (" + i.columns + ")"
	if i.predicate != "" {
		statement += " WHERE " + i.predicate
	}
	return statement
}
