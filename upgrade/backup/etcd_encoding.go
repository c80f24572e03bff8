package backup

import (
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/quorate-go/quorate/internal/etcddb"
)

// etcdChange is a put or a deletion, as etcd stores it in its bucket "key". The data of an archive's record is the
// sequence of the changes of one revision.
type etcdChange struct {
	// recordKey is the encoded revision, and encoded is the mvccpb.KeyValue.
	recordKey, encoded []byte
	// leaseTTL is the granted TTL of a put's lease in seconds, or 0 if there is no lease or its TTL is unknown.
	leaseTTL int64
}

func (c etcdChange) revision() int64 { return etcddb.DecodeRevision(c.recordKey) }

func (c etcdChange) isTombstone() bool { return etcddb.IsTombstone(c.recordKey) }

// appendTo appends recordKey and encoded, each after its length as a varint, and then leaseTTL as a varint.
func (c etcdChange) appendTo(data []byte) []byte {
	return protowire.AppendVarint(protowire.AppendBytes(protowire.AppendBytes(data, c.recordKey), c.encoded), uint64(c.leaseTTL))
}

// consumeChange decodes the first change in data. The result refers to data.
func consumeChange(data []byte) (c etcdChange, rest []byte, err error) {
	for _, field := range []*[]byte{&c.recordKey, &c.encoded} {
		value, size := protowire.ConsumeBytes(data)
		if size < 0 {
			return c, nil, etcddb.ErrMalformed
		}
		*field, data = value, data[size:]
	}
	leaseTTL, size := protowire.ConsumeVarint(data)
	if size < 0 {
		return c, nil, etcddb.ErrMalformed
	}
	c.leaseTTL = int64(leaseTTL)
	return c, data[size:], nil
}
