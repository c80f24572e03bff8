package datastore

import (
	"context"
	"fmt"
)

// FetchKey returns the current value of key and the revision of its last change. The revision is 0 if the key does not exist.
func FetchKey(ctx context.Context, store *Store, key string) (value []byte, revision int64, err error) {
	if err := store.validate("store"); err != nil {
		return nil, 0, err
	}
	const query = `SELECT id, COALESCE(deleted, 0), value FROM kine WHERE id = (SELECT MAX(id) FROM kine WHERE name = %s)`
	placeholder := "?"
	if store.endpoint.Engine == PostgreSQL {
		placeholder = "$1"
	}
	var deleted int64
	err = store.withSession(ctx, AccessInspect, func(ctx context.Context, c *session) error {
		return ignoreNoRows(c.conn.QueryRowContext(ctx, fmt.Sprintf(query, placeholder), key).Scan(&revision, &deleted, &value))
	})
	if err != nil || deleted != 0 {
		return nil, 0, err
	}
	return value, revision, nil
}
