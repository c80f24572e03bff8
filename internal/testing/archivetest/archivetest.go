// Package archivetest tests implementations of [archive.Store].
package archivetest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/iotest"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// ReadObject returns the content of an object.
func ReadObject(tb testing.TB, store archive.Store, name string) []byte {
	tb.Helper()
	object, err := store.Open(tb.Context(), name)
	testutil.NoError(tb, err)
	defer object.Close()
	content, err := io.ReadAll(object)
	testutil.NoError(tb, err)
	return content
}

// ExpectError reports an error unless actual matches expected.
func ExpectError(tb testing.TB, subject string, expected, actual error) {
	tb.Helper()
	if !errors.Is(actual, expected) {
		tb.Errorf("%s: expected %q, got %v", subject, expected, actual)
	}
}

// RunStoreTests checks the contract of [archive.Store] on an empty store. It creates an object of each size.
func RunStoreTests(t *testing.T, store archive.Store, sizes ...int) {
	for _, size := range sizes {
		t.Run(fmt.Sprint("Create/", size), func(t *testing.T) { testCreate(t, store, size) })
	}
	t.Run("ConcurrentCreate", func(t *testing.T) { testConcurrentCreate(t, store) })
	t.Run("ListAndDelete", func(t *testing.T) { testListAndDelete(t, store) })
	t.Run("InvalidCall", func(t *testing.T) { testInvalidCall(t, store) })
}

func testCreate(t *testing.T, store archive.Store, size int) {
	ctx, name, content := t.Context(), fmt.Sprint("create/", size), bytes.Repeat([]byte("0123456"), size/7+1)[:size]
	errSource := errors.New("the source failed")
	failingContent := io.MultiReader(bytes.NewReader(content), iotest.ErrReader(errSource))
	ExpectError(t, "Create with a failing reader", errSource, store.Create(ctx, name, failingContent))
	_, err := store.Open(ctx, name)
	ExpectError(t, "Open after a failed Create", fs.ErrNotExist, err)

	testutil.NoError(t, store.Create(ctx, name, bytes.NewReader(content)))
	ExpectError(t, "second Create", fs.ErrExist, store.Create(ctx, name, bytes.NewReader(make([]byte, size+1))))
	if actual := ReadObject(t, store, name); !bytes.Equal(content, actual) {
		t.Errorf("expected the first %d bytes, got %d others", size, len(actual))
	}
}

func testConcurrentCreate(t *testing.T, store archive.Store) {
	for round := range 4 { // SeaweedFS delays each loser of a race by about a second.
		name, errs := fmt.Sprint("race/", round), make([]error, 3)
		var creators sync.WaitGroup
		for i := range errs {
			creators.Go(func() { errs[i] = store.Create(t.Context(), name, strings.NewReader(fmt.Sprint(i))) })
		}
		creators.Wait()
		var winners []string
		for i, err := range errs {
			if err == nil {
				winners = append(winners, fmt.Sprint(i))
			} else {
				ExpectError(t, "a concurrent Create", fs.ErrExist, err)
			}
		}
		testutil.ExpectEqual(t, "successful creators", []string{string(ReadObject(t, store, name))}, winners)
	}
}

func testListAndDelete(t *testing.T, store archive.Store) {
	expectNames := func(directory string, expected ...string) {
		t.Helper()
		names, err := store.List(t.Context(), directory)
		testutil.NoError(t, err)
		testutil.ExpectEqual(t, "names in "+directory, expected, slices.Sorted(slices.Values(names)))
	}
	for _, name := range []string{"list/a", "list/b", "list/c/d/e", "list2/f"} {
		testutil.NoError(t, store.Create(t.Context(), name, strings.NewReader(name)))
	}
	expectNames("list", "a", "b", "c")
	expectNames("list/c/d", "e")
	expectNames("absent")
	testutil.NoError(t, store.Delete(t.Context()))
	testutil.NoError(t, store.Delete(t.Context(), "list/a", "list/absent", "absent/absent"))
	expectNames("list", "b", "c")
}

func testInvalidCall(t *testing.T, store archive.Store) {
	if store.Create(t.Context(), "../outside", strings.NewReader("")) == nil {
		t.Error("Create accepted a name outside the store")
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	ExpectError(t, "Create", context.Canceled, store.Create(ctx, "canceled", strings.NewReader("")))
	ExpectError(t, "Delete", context.Canceled, store.Delete(ctx, "list/b"))
	_, err := store.Open(ctx, "list/b")
	ExpectError(t, "Open", context.Canceled, err)
	_, err = store.List(ctx, "list")
	ExpectError(t, "List", context.Canceled, err)
}
