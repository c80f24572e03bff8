package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// retryCall retries call through the first member until it returns nil or one of successErrors.
func (c *Cluster) retryCall(description string, call func(context.Context, *clientv3.Client) error, successErrors ...error) {
	c.tb.Helper()
	WaitUntil(c.tb, description, func(ctx context.Context) error {
		err := call(ctx, c.Members()[0].Client())
		if slices.ContainsFunc(successErrors, func(target error) bool { return errors.Is(err, target) }) {
			return nil
		}
		return err
	})
}

// FragmentDatabases creates the given number of MiB of free pages in every member's database.
func (c *Cluster) FragmentDatabases(mebibytes int) {
	c.tb.Helper()
	for range mebibytes {
		c.retryCall("a write", func(ctx context.Context, client *clientv3.Client) error {
			_, err := client.Put(ctx, "filler", strings.Repeat("x", 1<<20))
			return err
		})
	}
	c.retryCall("a compaction", func(ctx context.Context, client *clientv3.Client) error {
		resp, err := client.Delete(ctx, "filler")
		if err == nil {
			_, err = client.Compact(ctx, resp.Header.Revision, clientv3.WithCompactPhysical())
		}
		return err
	}, rpctypes.ErrCompacted)
	c.WaitForFreePages(int64(mebibytes)<<20 - 1<<19)
}

// WaitForFreePages writes until every member reports the given free bytes. etcd updates that value only at a commit.
func (c *Cluster) WaitForFreePages(bytes int64) {
	c.tb.Helper()
	for _, m := range c.Members() {
		c.retryCall("free pages", func(ctx context.Context, client *clientv3.Client) error {
			status, err := m.Client().Status(ctx, m.ClientURL)
			if err != nil || status.DbSize-status.DbSizeInUse >= bytes {
				return err
			}
			_, err = client.Put(ctx, "key", "value")
			return errors.Join(err, fmt.Errorf("%s has %d bytes free", m.Name, status.DbSize-status.DbSizeInUse))
		})
	}
}

// FillQuota writes values of 64 KiB to key(0), key(1) and so on, until etcd returns ErrNoSpace.
func (c *Cluster) FillQuota(key func(int) string) {
	c.tb.Helper()
	i := 0
	c.retryCall("the NOSPACE alarm", func(ctx context.Context, client *clientv3.Client) (err error) {
		for ; err == nil; i++ {
			_, err = client.Put(ctx, key(i), strings.Repeat("x", 64<<10))
		}
		return err
	}, rpctypes.ErrNoSpace)
}

// EnableAuth enables authentication, with the user root. The certificate of [Cluster.PKI] also gets the root role.
func (c *Cluster) EnableAuth(password string) {
	c.tb.Helper()
	c.retryCall("the role", func(ctx context.Context, client *clientv3.Client) error {
		_, err := client.RoleAdd(ctx, "root")
		return err
	}, rpctypes.ErrRoleAlreadyExist)
	for _, user := range []string{"root", "etcd"} {
		c.retryCall("the user", func(ctx context.Context, client *clientv3.Client) error {
			_, _ = client.UserAdd(ctx, user, password) // If this fails, so does the grant.
			_, err := client.UserGrantRole(ctx, user, "root")
			return err
		})
	}
	c.retryCall("authentication", func(ctx context.Context, client *clientv3.Client) error {
		_, err := client.AuthEnable(ctx)
		return err
	}, rpctypes.ErrUserEmpty)
}
