package etcddb

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func generateBytes(size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	return content
}

func TestWriteSnapshot_AppendsDigestAtEveryChunkBoundary(t *testing.T) {
	content, scratch := generateBytes(3*copyBufferSize), testutil.Must(CreateScratchFile(t.TempDir()))
	defer scratch.Close()
	testutil.Must(scratch.Write(content))
	for _, size := range []int{0, 1, copyBufferSize - 1, copyBufferSize, copyBufferSize + 1, len(content)} {
		var output bytes.Buffer
		testutil.NoError(t, scratch.WriteSnapshot(t.Context(), &output, int64(size)))
		if digest := sha256.Sum256(content[:size]); !bytes.Equal(slices.Concat(content[:size], digest[:]), output.Bytes()) {
			t.Errorf("the snapshot of %d bytes differs, and has %d bytes", size, output.Len())
		}
	}
}

func TestCopyWithContext_ReturnsEveryError(t *testing.T) {
	canceledCtx, cancel := context.WithCancel(t.Context())
	cancel()
	_, closedOutput := io.Pipe()
	testutil.NoError(t, closedOutput.Close())
	for _, size := range []int{1, copyBufferSize, 2*copyBufferSize + 1} {
		content := generateBytes(size)
		truncatedInput := io.MultiReader(bytes.NewReader(content), iotest.ErrReader(io.ErrUnexpectedEOF))
		for expected, err := range map[error]error{
			io.ErrUnexpectedEOF: CopyWithContext(t.Context(), io.Discard, truncatedInput),
			io.ErrClosedPipe:    CopyWithContext(t.Context(), closedOutput, bytes.NewReader(content)),
			context.Canceled:    CopyWithContext(canceledCtx, io.Discard, bytes.NewReader(content)),
		} {
			if !errors.Is(err, expected) {
				t.Errorf("%d bytes: got error %v, expected %v", size, err, expected)
			}
		}
	}
}
