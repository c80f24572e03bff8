package archive

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"sync"

	"filippo.io/age"
	"github.com/klauspost/compress/zstd"

	"github.com/quorate-go/quorate/upgrade"
)

// maxWindowSize limits the memory that a zstd frame can demand.
const maxWindowSize = 64 << 20

// With a concurrency of 1, zstd starts no goroutines and needs no Close. Its constructors fail only for invalid options.
var (
	compressors = sync.Pool{New: func() any {
		compressor, _ := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithZeroFrames(true))
		return compressor
	}}
	decompressors = sync.Pool{New: func() any { return newDecompressor(zstd.WithDecoderMaxMemory(maxContentSize)) }}
)

func newDecompressor(options ...zstd.DOption) *zstd.Decoder {
	options = append(options, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindowSize))
	decompressor, _ := zstd.NewReader(nil, options...)
	return decompressor
}

// digester counts and hashes the bytes written to it.
type digester struct {
	hash hash.Hash
	size int64
}

func newDigester() *digester { return &digester{hash: sha256.New()} }

func (d *digester) Write(p []byte) (int, error) {
	d.size += int64(len(p))
	return d.hash.Write(p)
}

func (d *digester) digest() string { return hex.EncodeToString(d.hash.Sum(nil)) }

// encodeContent compresses the output of writeContent, and encrypts it unless recipients is empty.
func encodeContent(output io.Writer, recipients []age.Recipient, writeContent func(io.Writer) error) (payloadInfo, error) {
	written := newDigester()
	output = io.MultiWriter(output, written)
	finishEncryption := func() error { return nil }
	if len(recipients) > 0 {
		encryptor, err := age.Encrypt(output, recipients...)
		if err != nil {
			return payloadInfo{}, err
		}
		output, finishEncryption = encryptor, encryptor.Close
	}
	compressor := compressors.Get().(*zstd.Encoder)
	defer compressors.Put(compressor)
	compressor.Reset(output)
	defer compressor.Reset(nil)
	if err := writeContent(struct{ io.Writer }{compressor}); err != nil {
		return payloadInfo{}, err
	}
	err := errors.Join(compressor.Close(), finishEncryption())
	return payloadInfo{Size: written.size, SHA256: written.digest(), Plaintext: len(recipients) == 0}, err
}

// newEntry returns an entry whose payload is the encoded content.
func newEntry(kind entryKind, recipients []age.Recipient, content []byte) (*entry, error) {
	if len(content) > maxContentSize {
		return nil, upgrade.BadInput("the %s has %d bytes; the limit is %d", kind, len(content), maxContentSize)
	}
	var payload bytes.Buffer
	info, err := encodeContent(&payload, recipients, func(output io.Writer) error {
		_, err := output.Write(content)
		return err
	})
	return &entry{header: header{Kind: kind, Payload: info}, payload: payload.Bytes()}, err
}

// decrypt returns the compressed content of object.
func (a Archive) decrypt(object string, info payloadInfo, payload io.Reader) (io.Reader, error) {
	newIdentityError := func(problem, hint string) error {
		return upgrade.Invalidf(ReasonIdentity, "%s %s", object, problem).On(a.Store.String()).WithHint(hint)
	}
	const hint = "pass the private key of one of the writer's recipients"
	switch {
	case info.Plaintext && len(a.Identities) > 0:
		return nil, newIdentityError("is not encrypted, but an identity was given",
			"if you wrote the archive without encryption, omit the identity; otherwise someone has replaced it")
	case info.Plaintext:
		return payload, nil
	case len(a.Identities) == 0:
		return nil, newIdentityError("is encrypted, but no identity was given", hint)
	}
	compressed, err := age.Decrypt(payload, a.Identities...)
	if _, isMismatch := errors.AsType[*age.NoIdentityMatchError](err); isMismatch {
		return nil, newIdentityError("is not encrypted to any of the given identities", hint)
	} else if err != nil {
		return nil, newDefect(object, Altered, "it cannot be decrypted")
	}
	return compressed, nil
}

// decodePayload returns the content of a segment or an attachment.
func (a Archive) decodePayload(e *entry) ([]byte, error) {
	reader, err := a.decrypt(e.name(), e.Payload, bytes.NewReader(e.payload))
	if err != nil {
		return nil, err
	}
	compressed, err := io.ReadAll(reader)
	if err != nil {
		return nil, newDefect(e.name(), Altered, "it cannot be decrypted")
	}
	decompressor := decompressors.Get().(*zstd.Decoder)
	defer decompressors.Put(decompressor)
	content, err := decompressor.DecodeAll(compressed, nil)
	if err != nil {
		return nil, newDefect(e.name(), Altered, "it cannot be decompressed: %v", err)
	}
	return content, nil
}

func (a Archive) decodeSegment(segment *entry) ([]Record, error) {
	content, err := a.decodePayload(segment)
	if err != nil {
		return nil, err
	}
	return decodeRecords(segment, content)
}
