package kubejournal

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/upgrade/internal/journallog"
)

// This file stores all but the tail of a large record in additional ConfigMaps, the segments. A segment is never
// rewritten. A save creates its segments first, then commits them by updating the index in the journal's ConfigMap, and
// only then deletes the segments that it has replaced. An interrupted save therefore leaves the previous record intact.

const (
	// maxInlineSize is the size of the largest record that has no segments.
	maxInlineSize = 128 << 10
	// maxTailSize bounds the part of a record that follows its segments.
	maxTailSize = 64 << 10
	// maxSegmentSize leaves room in a ConfigMap for data that does not compress.
	maxSegmentSize = 960 << 10
	maxCacheSize   = 32 << 20
)

// segmentCache holds compressed segments by digest, so that the request count of a tick does not grow with the record.
var segmentCache = struct {
	sync.Mutex
	byDigest map[string][]byte
	size     int
}{byDigest: map[string][]byte{}}

func cacheSegment(digest string, compressed []byte) {
	segmentCache.Lock()
	defer segmentCache.Unlock()
	if segmentCache.size += len(compressed); segmentCache.size > maxCacheSize {
		clear(segmentCache.byDigest)
		segmentCache.size = len(compressed)
	}
	segmentCache.byDigest[digest] = compressed
}

func findCachedSegment(digest string) []byte {
	segmentCache.Lock()
	defer segmentCache.Unlock()
	return segmentCache.byDigest[digest]
}

func (j ConfigMap) parseIndex(stored *corev1.ConfigMap) (index segmentIndex, err error) {
	if text, found := stored.Data[indexKey]; found {
		if err := json.Unmarshal([]byte(text), &index); err != nil {
			return index, j.newCorruptionError("entry %s is invalid: %w", indexKey, err)
		}
	}
	return index, nil
}

// findTail returns the part of data that follows the segments with the given version, if a save may store
// only that part.
func findTail(data []byte, segmentsVersion string) (tail []byte, ok bool) {
	if segmentsVersion == "" {
		return data, len(data) <= maxInlineSize
	}
	size, isPrefix := journallog.FindPrefix(data, segmentsVersion)
	return data[size:], isPrefix && len(data)-size <= maxTailSize
}

// readSegments returns the segments' concatenated data. Its error satisfies IsNotFound if a segment is missing.
func (j ConfigMap) readSegments(ctx context.Context, index segmentIndex) ([]byte, error) {
	var data bytes.Buffer
	for _, s := range index.Segments {
		name, compressed := j.formatSegmentName(s.Number), findCachedSegment(s.SHA256)
		if compressed == nil {
			stored, err := j.configMaps().Get(ctx, name, metav1.GetOptions{})
			if apierrors.IsNotFound(err) {
				return nil, j.newCorruptionError("a segment is missing: %w", err)
			} else if err != nil {
				return nil, j.classifyRequestError(err)
			}
			if compressed = stored.BinaryData[segmentKey]; journallog.ComputeDigest(compressed) != s.SHA256 {
				return nil, j.newCorruptionError("the checksum of segment %s does not match", name)
			}
			cacheSegment(s.SHA256, compressed)
		}
		reader, err := gzip.NewReader(bytes.NewReader(compressed))
		if err == nil {
			_, err = io.CopyN(&data, reader, int64(min(s.Size, maxSegmentSize)))
		}
		if err != nil {
			return nil, j.newCorruptionError("segment %s: %w", name, err)
		}
	}
	if index.Version != "" && journallog.ComputeVersion(data.Bytes()) != index.Version {
		return nil, j.newCorruptionError("the segments do not match version %s of the index", index.Version)
	}
	return data.Bytes(), nil
}

// writeSegments returns an index whose segments hold all of data. It returns the numbers of the segments that it has
// created even on error. It merges new data with preceding segments that are no larger, which keeps the number of
// segments low and rewrites each byte at most log2(maxSegmentSize/maxTailSize) times.
func (j ConfigMap) writeSegments(
	ctx context.Context, previous segmentIndex, data []byte,
) (index segmentIndex, createdNumbers []int, err error) {
	index = segmentIndex{Version: journallog.ComputeVersion(data), NextNumber: previous.NextNumber}
	offset, isPrefix := journallog.FindPrefix(data, previous.Version)
	if isPrefix {
		index.Segments = slices.Clone(previous.Segments)
	}
	for _, last := range slices.Backward(index.Segments) {
		newSize := len(data) - offset
		if last.Size > newSize || last.Size+newSize > maxSegmentSize || last.Size > offset {
			break
		}
		offset, index.Segments = offset-last.Size, index.Segments[:len(index.Segments)-1]
	}
	index.Obsolete = listNumbers(previous.Segments[len(index.Segments):])
	for chunk := range slices.Chunk(data[offset:], maxSegmentSize) {
		var compressed bytes.Buffer
		writer := gzip.NewWriter(&compressed)
		_, err := writer.Write(chunk)
		if err = errors.Join(err, writer.Close()); err != nil {
			return index, createdNumbers, err
		}
		// A number is in use if another save was interrupted, or is concurrent and will conflict with this one.
		err = j.createSegment(ctx, index.NextNumber, compressed.Bytes())
		for apierrors.IsAlreadyExists(err) {
			index.Obsolete, index.NextNumber = append(index.Obsolete, index.NextNumber), index.NextNumber+1
			err = j.createSegment(ctx, index.NextNumber, compressed.Bytes())
		}
		if err != nil {
			return index, createdNumbers, err
		}
		digest := journallog.ComputeDigest(compressed.Bytes())
		index.Segments = append(index.Segments, segment{Number: index.NextNumber, Size: len(chunk), SHA256: digest})
		createdNumbers = append(createdNumbers, index.NextNumber)
		index.NextNumber++
	}
	return index, createdNumbers, nil
}

func listNumbers(segments []segment) (numbers []int) {
	for _, s := range segments {
		numbers = append(numbers, s.Number)
	}
	return numbers
}

func (j ConfigMap) createSegment(ctx context.Context, number int, compressed []byte) error {
	stored := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{
			Name: j.formatSegmentName(number), Annotations: map[string]string{segmentAnnotation: j.Name},
			OwnerReferences: []metav1.OwnerReference{j.Owner},
		},
		BinaryData: map[string][]byte{segmentKey: compressed},
	}
	if j.Finalizer != "" {
		stored.Finalizers = []string{j.Finalizer}
	}
	_, err := j.configMaps().Create(ctx, stored, metav1.CreateOptions{})
	return err
}

// removeSegmentFinalizer returns the ConfigMap with the segment's name, or nil if there is none.
// It removes the finalizer only if that ConfigMap is a segment of this journal.
func (j ConfigMap) removeSegmentFinalizer(ctx context.Context, number int) (*corev1.ConfigMap, error) {
	stored, err := j.configMaps().Get(ctx, j.formatSegmentName(number), metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, j.classifyRequestError(err)
	case stored.Annotations[segmentAnnotation] != j.Name:
		return stored, nil
	}
	return stored, j.removeFinalizer(ctx, stored)
}

// deleteSegments ignores errors, because the garbage collector deletes any remaining segment with the owner.
func (j ConfigMap) deleteSegments(ctx context.Context, numbers []int) {
	for _, number := range numbers {
		stored, _ := j.removeSegmentFinalizer(ctx, number)
		if stored != nil && stored.Annotations[segmentAnnotation] == j.Name {
			_ = j.configMaps().Delete(ctx, stored.Name, metav1.DeleteOptions{
				Preconditions: metav1.NewUIDPreconditions(string(stored.UID)),
			})
		}
	}
}

// deleteUnlistedSegments deletes the segments that a conflicting save has created, unless the journal lists them.
// client-go repeats a request after a response with Retry-After, so a save can be applied and conflict with itself.
func (j ConfigMap) deleteUnlistedSegments(ctx context.Context, numbers []int) {
	if len(numbers) == 0 {
		return
	}
	stored, err := j.fetchConfigMap(ctx)
	if err != nil || stored == nil {
		return
	}
	if index, err := j.parseIndex(stored); err == nil {
		listed := listNumbers(index.Segments)
		j.deleteSegments(ctx, slices.DeleteFunc(numbers, func(number int) bool { return slices.Contains(listed, number) }))
	}
}

// removeSegmentFinalizers removes the finalizer from every segment. The segments of an interrupted save are not in
// index, and have consecutive numbers from index.NextNumber.
func (j ConfigMap) removeSegmentFinalizers(ctx context.Context, index segmentIndex) error {
	for _, number := range slices.Concat(listNumbers(index.Segments), index.Obsolete) {
		if _, err := j.removeSegmentFinalizer(ctx, number); err != nil {
			return err
		}
	}
	for number := index.NextNumber; ; number++ {
		if stored, err := j.removeSegmentFinalizer(ctx, number); err != nil || stored == nil {
			return err
		}
	}
}
