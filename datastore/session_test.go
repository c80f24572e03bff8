package datastore

import (
	"context"
	"database/sql/driver"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

// queuingDriver never completes a connection, like a pooler in session mode whose pool is exhausted.
type queuingDriver struct{}

func (queuingDriver) Engine() Engine { return PostgreSQL }

func (queuingDriver) Connector(ctx context.Context, _ Endpoint, _ Access) (driver.Connector, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestConnectExtraSession_ReturnsNilIfConnectionIsQueued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &Store{
			driver: queuingDriver{}, endpoint: Endpoint{Engine: PostgreSQL}, dialect: postgresDialect{}, usesFallback: new(atomic.Bool),
		}
		if c, err := store.connectExtraSession(t.Context()); c != nil || err != nil {
			t.Errorf("got session %v and error %v, expected neither", c, err)
		}
	})
}
