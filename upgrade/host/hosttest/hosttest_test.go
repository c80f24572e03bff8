package hosttest_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/hosttest"
)

// defectVariable makes the test binary run the suite on a defectiveHost with the named defect.
const defectVariable = "QUORATE_HOSTTEST_DEFECT"

type defectiveHost struct {
	host.Host
	defect string
}

func (d defectiveHost) WriteFile(ctx context.Context, path string, content io.Reader, opts host.WriteOptions) error {
	switch d.defect {
	case "ignores IfSHA256":
		opts.IfSHA256 = ""
	case "writes partial content":
		data, readErr := io.ReadAll(content)
		return errors.Join(readErr, d.Host.WriteFile(ctx, path, bytes.NewReader(data), opts))
	}
	return d.Host.WriteFile(ctx, path, content, opts)
}

func (d defectiveHost) Run(ctx context.Context, cmd host.Command) ([]byte, error) {
	switch d.defect {
	case "ignores the context":
		ctx = context.WithoutCancel(ctx)
	case "drops Env":
		cmd.Env = nil
	}
	output, err := d.Host.Run(ctx, cmd)
	if err != nil && d.defect == "loses error types" {
		err = errors.New(err.Error())
	}
	return output, err
}

func TestRun_ReportsDefects(t *testing.T) {
	if defect := os.Getenv(defectVariable); defect != "" {
		parent := t.TempDir()
		hosttest.Run(t, defectiveHost{host.Local(), defect}, parent, nil)
		testutil.ExpectEqual(t, "remaining files", 0, len(testutil.Must(os.ReadDir(parent))))
		return
	}
	for _, test := range []struct{ defect, subtest, expected string }{
		{"none", "ConditionalWrite", "PASS"},
		{"none", "DialSupportsDataAndDeadlines", "SKIP"},
		{"ignores IfSHA256", "ConditionalWrite", "FAIL"},
		{"writes partial content", "ContentErrorChangesNothing", "FAIL"},
		{"ignores the context", "CancelledContextChangesNothing", "FAIL"},
		{"drops Env", "ArgumentsAreQuoted", "FAIL"},
		{"loses error types", "ExitStatus", "FAIL"},
	} {
		name := t.Name() + "/" + test.subtest
		suite := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run="+name)
		suite.Env = append(os.Environ(), defectVariable+"="+test.defect)
		output, err := suite.CombinedOutput()
		if !strings.Contains(string(output), "--- "+test.expected+": "+name) || (err != nil) != (test.expected == "FAIL") {
			t.Errorf("defect %q: expected %s of %s, got %v:\n%s", test.defect, test.expected, name, err, output)
		}
	}
}
