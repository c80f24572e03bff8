//go:build !linux

package etcddb

import bolt "go.etcd.io/bbolt"

// ReleasePages has an effect only on Linux.
func (s *ScratchFile) ReleasePages(*bolt.Tx) {}
