// Package migrate converts a cluster's data between kine and etcd.
//
//   - [ToEtcd] writes an etcd snapshot, for [etcdutil.Restore], etcdutl or k3s.
//   - [FromEtcd] loads an etcd snapshot into a kine database.
//
// Keys and values are copied byte for byte, including k3s's bootstrap data. Each key keeps its revisions and its time to
// live, so the apiserver lists identical objects. The store's revision increases, and its history is discarded.
package migrate
