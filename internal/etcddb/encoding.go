package etcddb

import (
	"encoding/binary"
	"errors"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/protowire"
)

// The messages are encoded by hand, because etcd's Go types have different methods in 3.6 and 3.7.

// The fields of mvccpb.KeyValue.
const (
	fieldKey = iota + 1
	fieldCreateRevision
	fieldModRevision
	fieldVersion
	fieldValue
	fieldLease
)

// The fields of leasepb.Lease.
const (
	fieldLeaseID = iota + 1
	fieldLeaseTTL
	fieldLeaseRemainingTTL
)

// ErrMalformed is the error for a record that cannot be decoded.
var ErrMalformed = errors.New("malformed etcd record")

// EncodeKeyValue returns the bytes that etcd stores for kv. Those of a deletion have only the key.
func EncodeKeyValue(kv *mvccpb.KeyValue, isTombstone bool) []byte {
	const maxOverhead = fieldLease * (1 + binary.MaxVarintLen64)
	data := appendBytesField(make([]byte, 0, len(kv.Key)+len(kv.Value)+maxOverhead), fieldKey, kv.Key)
	if isTombstone {
		return data
	}
	data = appendIntegerField(data, fieldCreateRevision, kv.CreateRevision)
	data = appendIntegerField(data, fieldModRevision, kv.ModRevision)
	data = appendIntegerField(data, fieldVersion, kv.Version)
	return appendIntegerField(appendBytesField(data, fieldValue, kv.Value), fieldLease, kv.Lease)
}

// DecodeKeyValue returns a value that refers to data.
func DecodeKeyValue(data []byte) (*mvccpb.KeyValue, error) {
	fields, err := decodeFields(data)
	return &mvccpb.KeyValue{
		Key: fields[fieldKey].bytes, Value: fields[fieldValue].bytes, Lease: fields[fieldLease].integer,
		CreateRevision: fields[fieldCreateRevision].integer, ModRevision: fields[fieldModRevision].integer,
		Version: fields[fieldVersion].integer,
	}, err
}

// EncodeLeaseKey returns a key of BucketLeases.
func EncodeLeaseKey(id int64) []byte { return binary.BigEndian.AppendUint64(nil, uint64(id)) }

// EncodeLease returns a value of BucketLeases.
func EncodeLease(id, ttl int64) []byte {
	return appendIntegerField(appendIntegerField(nil, fieldLeaseID, id), fieldLeaseTTL, ttl)
}

// DecodeLease returns 0 for empty data. remainingTTL is 0 unless etcd has checkpointed the lease.
func DecodeLease(data []byte) (ttl, remainingTTL int64, err error) {
	fields, err := decodeFields(data)
	return fields[fieldLeaseTTL].integer, fields[fieldLeaseRemainingTTL].integer, err
}

func appendIntegerField(data []byte, number protowire.Number, value int64) []byte {
	if value == 0 {
		return data
	}
	return protowire.AppendVarint(protowire.AppendTag(data, number, protowire.VarintType), uint64(value))
}

func appendBytesField(data []byte, number protowire.Number, value []byte) []byte {
	if len(value) == 0 {
		return data
	}
	return protowire.AppendBytes(protowire.AppendTag(data, number, protowire.BytesType), value)
}

type fieldContent struct {
	integer int64
	bytes   []byte
}

// decodeFields returns the fields of a message by number. It skips those above fieldLease.
func decodeFields(data []byte) (fields [fieldLease + 1]fieldContent, err error) {
	for len(data) > 0 {
		number, wireType, fieldSize := protowire.ConsumeField(data)
		if fieldSize < 0 {
			return fields, ErrMalformed
		}
		_, _, tagSize := protowire.ConsumeTag(data)
		switch {
		case number > fieldLease:
		case wireType == protowire.VarintType:
			value, _ := protowire.ConsumeVarint(data[tagSize:])
			fields[number].integer = int64(value)
		case wireType == protowire.BytesType:
			fields[number].bytes, _ = protowire.ConsumeBytes(data[tagSize:])
		}
		data = data[fieldSize:]
	}
	return fields, nil
}
