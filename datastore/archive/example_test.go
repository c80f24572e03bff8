package archive_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"filippo.io/age"

	"github.com/quorate-go/quorate/datastore/archive"
)

func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	path, err := os.MkdirTemp("", "archive")
	check(err)
	defer os.RemoveAll(path)
	store := archive.Directory(path)
	identity, err := age.GenerateHybridIdentity()
	check(err)

	writer, err := archive.OpenWriter(ctx, store, archive.WriterOptions{
		Source: "example", Recipients: []age.Recipient{identity.Recipient()},
	})
	check(err)
	_, err = writer.WriteBase(ctx, func(output io.Writer) (archive.BaseInfo, error) {
		_, err := fmt.Fprintln(output, "state at revision 10")
		return archive.BaseInfo{Revision: 10}, err
	})
	check(err)
	check(writer.Append(ctx, []archive.Record{
		{Revision: 11, Time: time.Now(), Data: []byte("create a")},
		{Revision: 12, Time: time.Now(), Data: []byte("delete a")},
	}, nil))
	check(writer.Close(ctx))

	reader := archive.Archive{Store: store, Identities: []age.Identity{identity}}
	check(reader.Read(ctx, archive.Target{Revision: 11}, func(point *archive.Point) error {
		base, err := point.OpenBase(ctx)
		if err != nil {
			return err
		}
		defer base.Close()
		if _, err := io.Copy(os.Stdout, base); err != nil {
			return err
		}
		for record, err := range point.Records(ctx) {
			if err != nil {
				return err
			}
			fmt.Printf("%d: %s\n", record.Revision, record.Data)
		}
		return nil
	}))
	// Output:
	// state at revision 10
	// 11: create a
}
