package etcdtest

import (
	"context"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// ListKeys returns "key=value" for each key with the prefix, read through the member.
func (m *Member) ListKeys(prefix string) (lines []string) {
	m.cluster.tb.Helper()
	WaitUntil(m.cluster.tb, "the keys below "+prefix, func(ctx context.Context) error {
		response, err := m.Client().Get(ctx, prefix, clientv3.WithPrefix())
		if err != nil {
			return err
		}
		for _, pair := range response.Kvs {
			lines = append(lines, fmt.Sprintf("%s=%s", pair.Key, pair.Value))
		}
		return nil
	})
	return lines
}
