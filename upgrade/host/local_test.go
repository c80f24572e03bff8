package host_test

import (
	"errors"
	"net"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/hostfault"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/hosttest"
)

func TestLocal(t *testing.T) { hosttest.Run(t, host.Local(), t.TempDir(), net.Listen) }

func TestWriteFile_RemovesStaleTemporaryFiles(t *testing.T) {
	hostfault.CheckStaleTemporaryFiles(t, host.Local(), t.TempDir())
}

func TestRun_ProgramDoesNotOutliveCaller(t *testing.T) {
	hosttest.RunCallerFailures(t, func() {}, host.Local)
}

func TestWriteFile_RejectsNilContent(t *testing.T) {
	if err := host.Local().WriteFile(t.Context(), t.TempDir()+"/a", nil, host.WriteOptions{}); !errors.Is(err, upgrade.ReasonBadInput) {
		t.Errorf("WriteFile = %v, expected BadInput", err)
	}
}
