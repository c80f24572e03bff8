package testutil

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"
)

// ExpectResponse polls url for up to two minutes, until the response has the status and its body contains all parts.
func ExpectResponse(tb testing.TB, url string, status int, parts ...string) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), 2*time.Minute)
	defer cancel()
	err := Poll(ctx, "the response of "+url, time.Minute, func(ctx context.Context) error {
		response, err := http.DefaultClient.Do(Must(http.NewRequestWithContext(ctx, http.MethodGet, url, nil)))
		if err != nil {
			return err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		isExpected := response.StatusCode == status
		for _, part := range parts {
			isExpected = isExpected && strings.Contains(string(body), part)
		}
		if err == nil && !isExpected {
			err = fmt.Errorf("expected status %d and %q, got %d and:\n%s", status, parts, response.StatusCode, body)
		}
		return err
	})
	if err != nil {
		tb.Error(err)
	}
}
