package etcdutil

import (
	"cmp"
	"crypto/sha1"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"path"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
)

// This file encodes the Raft state of a restored member, as etcdutl does: a WAL
// with one committed entry for each member, and a Raft snapshot at the last entry.
// The snapshot makes the leader send its database to a member that joins later.
// etcd 3.5, 3.6 and 3.7 read the same formats, which only etcd's server module exports.

const (
	// initialTerm is the Raft term of the restored log.
	initialTerm = 1
	walFileName = "0000000000000000-0000000000000000.wal"
)

// The types of WAL records.
const (
	recordMetadata = iota + 1
	recordEntry
	recordHardState
	recordChecksum
	recordSnapshot
)

var castagnoliTable = crc32.MakeTable(crc32.Castagnoli)

// storedMember is a member in the JSON encoding of etcd's log and database.
type storedMember struct {
	ID       uint64   `json:"id"`
	PeerURLs []string `json:"peerURLs"`
	Name     string   `json:"name,omitempty"`
}

// initialCluster is the identity of a restored cluster.
type initialCluster struct {
	id ID
	// members is sorted by ID.
	members []storedMember
	// removedIDs are the members, in hexadecimal, whose requests the cluster answers with "member removed".
	removedIDs []string
}

// newInitialCluster derives the member and cluster IDs with etcd's algorithm, from a cluster token that contains runID.
// The IDs are therefore unique to the run, and the same after a resume. members must have passed validation.
func newInitialCluster(members []RestoreMember, runID string) (c initialCluster) {
	hashID := func(data []byte) uint64 {
		sum := sha1.Sum(data)
		return binary.BigEndian.Uint64(sum[:])
	}
	for _, m := range members {
		peers, _ := parsePeerURLs(m.PeerURL)
		urls := slices.Sorted(slices.Values(formatURLs(peers)))
		id := hashID([]byte(strings.Join(urls, "") + clusterTokenPrefix + runID))
		c.members = append(c.members, storedMember{id, urls, m.Name})
	}
	slices.SortFunc(c.members, func(a, b storedMember) int { return cmp.Compare(a.ID, b.ID) })
	var memberIDs []byte
	for _, m := range c.members {
		memberIDs = binary.BigEndian.AppendUint64(memberIDs, m.ID)
	}
	c.id = ID(hashID(memberIDs))
	return c
}

// lastIndex returns the index of the last entry of the restored log.
func (c initialCluster) lastIndex() uint64 { return uint64(len(c.members)) }

// protoMessage is an encoded protobuf message.
type protoMessage []byte

func (m protoMessage) appendVarint(field protowire.Number, value uint64) protoMessage {
	return protowire.AppendVarint(protowire.AppendTag(m, field, protowire.VarintType), value)
}

func (m protoMessage) appendBytes(field protowire.Number, value []byte) protoMessage {
	return protowire.AppendBytes(protowire.AppendTag(m, field, protowire.BytesType), value)
}

// encodeMetadata returns the etcdserverpb.Metadata with which each WAL file of the named member starts.
func (c initialCluster) encodeMetadata(name string) protoMessage {
	index := slices.IndexFunc(c.members, func(m storedMember) bool { return m.Name == name })
	return protoMessage{}.appendVarint(1, c.members[index].ID).appendVarint(2, uint64(c.id))
}

// encodeConfState returns a raftpb.ConfState in which every member votes.
func (c initialCluster) encodeConfState() (state protoMessage) {
	for _, m := range c.members {
		state = state.appendVarint(1, m.ID)
	}
	return state.appendVarint(5, 0) // auto_leave
}

// encodeWAL returns the named member's WAL file.
func (c initialCluster) encodeWAL(name string) (file []byte) {
	var checksum uint32
	appendRecord := func(recordType uint64, data protoMessage) {
		checksum = crc32.Update(checksum, castagnoliTable, data)
		record := protoMessage{}.appendVarint(1, recordType).appendVarint(2, uint64(checksum)) // walpb.Record
		if data != nil {
			record = record.appendBytes(3, data)
		}
		// A frame is a multiple of 8 bytes. The top byte of its header holds the padding's length.
		header, padding := uint64(len(record)), -len(record)&7
		if padding > 0 {
			header |= uint64(0x80|padding) << 56
		}
		file = slices.Concat(binary.LittleEndian.AppendUint64(file, header), record, make([]byte, padding))
	}
	appendRecord(recordChecksum, nil)
	appendRecord(recordMetadata, c.encodeMetadata(name))
	appendRecord(recordSnapshot, protoMessage{}.appendVarint(1, 0).appendVarint(2, 0))
	for i, m := range c.members {
		// raftpb.ConfChange: id, type ConfChangeAddNode, node_id, context.
		change := protoMessage{}.appendVarint(1, 0).appendVarint(2, 0).appendVarint(3, m.ID).appendBytes(4, encodeJSON(m))
		// raftpb.Entry: type EntryConfChange, term, index, data.
		entry := protoMessage{}.appendVarint(1, 1).appendVarint(2, initialTerm).appendVarint(3, uint64(i+1)).appendBytes(4, change)
		appendRecord(recordEntry, entry)
	}
	// raftpb.HardState: term, vote, commit.
	appendRecord(recordHardState,
		protoMessage{}.appendVarint(1, initialTerm).appendVarint(2, c.members[0].ID).appendVarint(3, c.lastIndex()))
	// walpb.Snapshot: index, term, conf_state.
	appendRecord(recordSnapshot,
		protoMessage{}.appendVarint(1, c.lastIndex()).appendVarint(2, initialTerm).appendBytes(3, c.encodeConfState()))
	return file
}

func (c initialCluster) raftSnapshotName() string {
	return fmt.Sprintf("%016x-%016x.snap", initialTerm, c.lastIndex())
}

// encodeRaftSnapshot returns a snappb.Snapshot that wraps a raftpb.Snapshot.
func (c initialCluster) encodeRaftSnapshot() []byte {
	metadata := protoMessage{}.appendBytes(1, c.encodeConfState()).appendVarint(2, c.lastIndex()).appendVarint(3, initialTerm)
	snapshot := protoMessage{}.appendBytes(1, c.encodeV2Store()).appendBytes(2, metadata)
	return protoMessage{}.appendVarint(1, uint64(crc32.Checksum(snapshot, castagnoliTable))).appendBytes(2, snapshot)
}

// v2Node is a node of etcd's v2 store. It is a directory if Children is not nil.
type v2Node struct {
	Path, Value string
	Children    map[string]v2Node
}

func newV2Directory(name string, children ...v2Node) v2Node {
	directory := v2Node{Path: name, Children: map[string]v2Node{}}
	for _, child := range children {
		directory.Children[path.Base(child.Path)] = child
	}
	return directory
}

// encodeV2Store returns the v2 store, from which etcd 3.5 reads the membership.
func (c initialCluster) encodeV2Store() []byte {
	var members []v2Node
	for _, m := range c.members {
		directory := "/0/members/" + ID(m.ID).String()
		members = append(members, newV2Directory(directory,
			v2Node{Path: directory + "/raftAttributes", Value: string(encodeJSON(map[string]any{"peerURLs": m.PeerURLs}))}))
	}
	membership := []v2Node{newV2Directory("/0/members", members...)}
	var removed []v2Node
	for _, id := range c.removedIDs {
		removed = append(removed, v2Node{Path: "/0/removed_members/" + id})
	}
	if removed != nil {
		membership = append(membership, newV2Directory("/0/removed_members", removed...))
	}
	root := newV2Directory("/", newV2Directory("/0", membership...), newV2Directory("/1"))
	return encodeJSON(map[string]any{"Root": root})
}

// encodeJSON encodes a value that consists of strings and integers, which cannot fail.
func encodeJSON(value any) []byte {
	data, _ := json.Marshal(value)
	return data
}
