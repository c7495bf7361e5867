"""Small documents of each format, written by their specifications."""

import io
import zipfile

FILLER = "".join(f"Entry {number} tells of plain weather and long walks.\n" for number in range(300))
WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def docx(body):
    return zipped({"word/document.xml": f'<w:document xmlns:w="{WORD}"><w:body>{body}</w:body></w:document>'})


def paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def epub(*chapters, **more):
    """The archive and the manifest list the chapters backwards, so only the spine has their order."""
    numbers = range(len(chapters))
    items = "".join(f'<item id="c{n}" href="text/part%20{n}.xhtml"/>' for n in reversed(numbers))
    spine = "".join(f'<itemref idref="c{n}"/>' for n in numbers)
    rootfile = '<rootfiles><rootfile full-path="OPS/book.opf"/></rootfiles>'
    return zipped(
        {
            "META-INF/container.xml": f'<container xmlns="urn:oasis:container">{rootfile}</container>',
            "OPS/book.opf": f'<package xmlns="urn:opf"><manifest>{items}</manifest><spine>{spine}</spine></package>',
            **{f"OPS/text/part {n}.xhtml": f"<html><body>{chapters[n]}</body></html>" for n in reversed(numbers)},
            **more,
        }
    )


def pdf(*pages):
    """A page that is None has only a picture."""
    font = "/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    picture = "/Subtype /Image /Width 1 /Height 1 /ColorSpace /DeviceGray /BitsPerComponent 8 /Length 1"
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    objects.append(f"<< {picture} >>\nstream\nA\nendstream")
    for text in pages:
        resources = "/XObject << /I 3 0 R >>" if text is None else font
        content = "/I Do" if text is None else f"BT /F 9 Tf 9 700 Td ({text}) Tj ET"
        page = f"/Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Contents {len(objects) + 2} 0 R"
        objects.append(f"<< {page} /Resources << {resources} >> >>")
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    data, offsets = "%PDF-1.4\n", ""
    for number, body in enumerate(objects, 1):
        offsets += f"{len(data):010} 00000 n \n"
        data += f"{number} 0 obj\n{body}\nendobj\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n{offsets}"
    return f"{data}{table}trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(data)}\n%%EOF".encode()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder
